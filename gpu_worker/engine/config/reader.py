"""Reads a model's config.json into a spec. A setting known to be unsupported raises SetupError."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gpu_worker.engine.config.families import FAMILIES, Family
from gpu_worker.engine.config.quantization import read_quantization
from gpu_worker.engine.config.sentence import is_sentence_model
from gpu_worker.engine.config.settings import read_architecture, read_config, require
from gpu_worker.engine.config.spec import EncoderSpec, ExpertsSpec, ModelSpec, Rope, Task
from gpu_worker.engine.errors import SetupError

ENCODERS = [
    f"{name}{head}"
    for name in ("Bert", "Roberta", "XLMRoberta")
    for head in ("Model", "ForSequenceClassification")
]
# transformers chooses a model's code by its type, so a known architecture is not enough.
DECODER_TYPES = (
    *("gemma3_text", "granite", "llama", "ministral", "mistral", "mixtral", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
# Each value says whether the encoder's position ids start after the padding token's id.
ENCODER_TYPES = {"bert": False, "camembert": True, "roberta": True, "xlm-roberta": True}
LAYER_TYPES = ("full_attention", "sliding_attention")
ACTIVATION_NAMES = {"silu": "silu", "gelu": "gelu_pytorch_tanh"}
EXTENSIONS = ("attention_bias", "mlp_bias", "attn_logit_softcapping", "final_logit_softcapping")
MUST_BE_OFF = (*EXTENSIONS, "use_bidirectional_attention")
# Each type of RoPE needs these settings, besides `rope_theta`.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("short_factor", "long_factor", "original_max_position_embeddings"),
    "yarn": ("original_max_position_embeddings",),
}
# These RoPE settings are implemented. Any other is refused, unless it is listed below.
ROPE_SETTINGS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate"),
    *(name for names in ROPE_TYPES.values() for name in names),
}
# These change nothing for text.
INERT_ROPE_SETTINGS = {"finetuned", "max_position_embeddings", "mrope_interleaved", "mrope_section"}
# These change nothing at the given value.
NEUTRAL_ROPE_VALUES = {"apply_yarn_scaling": True, "extrapolation_factor": 1, "mscale": 1}

Result = TypeVar("Result")


class Reader(Protocol):
    def __call__(self, read: Callable[[Path], Result], folder: Path, /) -> Result:
        """Return `read(folder)`, which needs transformers and so may run in another process."""


def read_here(read: Callable[[Path], Result], folder: Path) -> Result:
    return read(folder)


def read_any_spec(folder: Path) -> ModelSpec | EncoderSpec | Task:
    """Return the spec of a model that has a family, or else the task that the adapter must do."""
    architecture, task = read_architecture(folder), read_task(folder)
    if architecture in ENCODERS and task != "generate":
        config = read_config(folder)
        return _encoder_spec(config, task) if _is_plain_encoder(config) else task
    if architecture in FAMILIES and task == "generate":
        config, family = read_config(folder), FAMILIES[architecture]
        return task if _needs_adapter(config, family) else _decoder_spec(config, family)
    return task


def read_task(folder: Path) -> Task:
    if is_sentence_model(folder):
        return "embed"
    is_classifier = read_architecture(folder).endswith("ForSequenceClassification")
    return "classify" if is_classifier else "generate"


def read_spec(folder: Path) -> ModelSpec:
    """Read the spec of a decoder that has a family. Any other model raises SetupError."""
    require("architecture", architecture := read_architecture(folder), FAMILIES)
    return _decoder_spec(read_config(folder), FAMILIES[architecture])


def _needs_adapter(config: Any, family: Family) -> bool:
    """Say whether a setting is on that transformers has for this model, and the family lacks."""
    is_extended = any(getattr(config, n, None) and hasattr(type(config), n) for n in EXTENSIONS)
    return is_extended or _activation_of(config) != ACTIVATION_NAMES[family.activation]


def _activation_of(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _decoder_spec(config: Any, family: Family) -> ModelSpec:
    require("model_type", config.model_type, DECODER_TYPES)
    require("is_causal", getattr(config, "is_causal", True), (True,))
    require("hidden_act", _activation_of(config), (ACTIVATION_NAMES[family.activation],))
    for name in MUST_BE_OFF:
        require(name, getattr(config, name, None) or False, (False,))
    layers, heads = range(config.num_hidden_layers), config.num_attention_heads
    has_window = family.has_sliding_window or config.model_type not in ("llama", "granite")
    window = getattr(config, "sliding_window", None) if has_window else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" for _ in layers]
    for kind in kinds:
        require("layer_types", kind, LAYER_TYPES)
    rotates = getattr(config, "no_rope_layers", None) or [True for _ in layers]
    ropes = [_rope(config, family, kinds[i]) if rotates[i] else None for i in layers]
    rotating = [rope for rope in ropes if rope]
    longest = min(
        longest_context(config.max_position_embeddings, rope) for rope in rotating or [{}]
    )
    max_context, limited_by = tightest_limit(longest, limits_of_unimplemented(config, rotating))
    if (quantization := read_quantization(config)) and quantization.packing == "mxfp4":
        raise SetupError("The model's quant_method is mxfp4, which is supported only for gpt-oss")
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=len(layers),
        num_heads=heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        max_context=max_context,
        configured_context=config.max_position_embeddings,
        context_limited_by=limited_by,
        norm_epsilon=config.rms_norm_eps,
        rope=ropes[0],
        tied_embeddings=config.tie_word_embeddings,
        family=family,
        rope_overrides={i: rope for i, rope in enumerate(ropes) if rope != ropes[0]},
        windows={i: window for i in layers if window and kinds[i] == "sliding_attention"},
        query_scalar=getattr(config, "query_pre_attn_scalar", None),
        experts=_experts(config),
        quantization=quantization,
    )
    if config.model_type != "granite":
        return spec
    return replace(
        spec,
        query_scalar=config.attention_multiplier**-2,
        embedding_multiplier=config.embedding_multiplier,
        residual_multiplier=config.residual_multiplier,
        logits_divisor=config.logits_scaling,
    )


def _rope(config: Any, family: Family, layer_type: str) -> Rope:
    parameters = config.rope_parameters
    if layer_type in parameters:
        # A scaling outside the layer types' own settings would apply to no layer.
        outer = parameters.get("rope_type") or parameters.get("type") or "default"
        require("rope_type outside its layer types", outer, ("default",))
    given = parameters.get(layer_type, parameters)
    # transformers takes a null `truncate` as false, and any other null as absent.
    rope: Rope = {k: v for k, v in given.items() if v is not None or k == "truncate"}
    require("rope_type", rope.get("rope_type"), ROPE_TYPES)
    if rope["rope_type"] == "default":
        require("rope_type is default, but its type", rope.get("type"), (None, "default", "mrope"))
    for name in ("rope_theta", *ROPE_TYPES[rope["rope_type"]]):
        if not rope.get(name):
            raise SetupError(f"The model's {rope['rope_type']} RoPE has no {name}")
    for name in sorted(rope.keys() - ROPE_SETTINGS - INERT_ROPE_SETTINGS):
        require(f"RoPE setting {name}", rope[name], (NEUTRAL_ROPE_VALUES.get(name),))
    if not family.allows_partial_rope:
        require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    if rope["rope_type"] in ("longrope", "yarn") and not rope.get("factor"):
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def longest_context(configured: int, rope: Rope) -> int:
    """Return the context that a layer allows. A YaRN block may outgrow max_position_embeddings."""
    original = rope.get("original_max_position_embeddings", 0)
    stretched = rope.get("factor", 0) * original if rope.get("rope_type") == "yarn" else 0
    return int(max(configured, stretched))


def limits_of_unimplemented(config: Any, ropes: list[Rope]) -> dict[str, int]:
    """Map each setting that is not implemented to the context in which it changes nothing."""
    limits = {}
    if dual := getattr(config, "dual_chunk_attention_config", None):
        if not (size := dual.get("chunk_size")):
            raise SetupError("The model's dual_chunk_attention_config has no chunk_size")
        # Distances between tokens are true up to the chunk size, and within the first two chunks.
        # Past the original context, attention scores are scaled as well.
        limits["dual_chunk_attention_config"] = min(
            size,
            2 * (size - (dual.get("local_size") or 0)),
            dual.get("original_max_position_embeddings") or size,
        )
    if size := getattr(config, "attention_chunk_size", None):
        limits["attention_chunk_size"] = size
    # Queries are scaled up once their position passes the original context.
    original = "original_max_position_embeddings"
    scalings = [("llama_4_scaling_beta", r) for r in ropes if r.get("llama_4_scaling_beta")]
    if scaling := getattr(config, "llama_4_scaling", None):
        scalings.append(("llama_4_scaling", scaling))
    for name, scaling in scalings:
        if not scaling.get(original):
            raise SetupError(f"The model's {name} has no {original}")
        limits[name] = scaling[original]
    return limits


def tightest_limit(longest: int, limits: dict[str, int]) -> tuple[int, str]:
    """Return the context that all limits allow, and the setting that limits it, if any does."""
    name = min((n for n in limits if limits[n] < longest), key=limits.__getitem__, default="")
    return limits.get(name, longest), name


def _experts(config: Any) -> ExpertsSpec | None:
    if config.model_type == "mixtral":
        return ExpertsSpec(
            layers=frozenset(range(config.num_hidden_layers)),
            count=config.num_local_experts,
            per_token=config.num_experts_per_tok,
            intermediate_size=config.intermediate_size,
            normalizes_router_weights=True,
        )
    if not getattr(config, "num_experts", 0):
        return None
    sparse = range(
        config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step
    )
    return ExpertsSpec(
        layers=frozenset(sparse) - set(config.mlp_only_layers),
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalizes_router_weights=config.norm_topk_prob,
    )


def _is_plain_encoder(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", False) or getattr(config, "is_decoder", False)
    is_plain = config.hidden_act == "gelu" and not getattr(config, "quantization_config", None)
    return config.model_type in ENCODER_TYPES and is_plain and not is_causal


def _encoder_spec(config: Any, task: Task) -> EncoderSpec:
    positions = getattr(config, "position_embedding_type", "absolute")
    require("position_embedding_type", positions, ("absolute",))
    first_position = config.pad_token_id + 1 if ENCODER_TYPES[config.model_type] else 0
    return EncoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_token_types=config.type_vocab_size,
        first_position=first_position,
        max_context=config.max_position_embeddings - first_position,
        norm_epsilon=config.layer_norm_eps,
        num_labels=config.num_labels if task == "classify" else 0,
    )
