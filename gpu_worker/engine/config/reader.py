"""Reads a model's config.json into a spec. A setting known to be unsupported raises SetupError."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from gpu_worker.engine.config.families import FAMILIES, Family
from gpu_worker.engine.config.spec import EncoderSpec, ExpertsSpec, ModelSpec, Rope
from gpu_worker.engine.errors import SetupError

# Each value says whether the encoder's position ids start after the padding token's id.
ENCODERS = {"BertModel": False, "RobertaModel": True, "XLMRobertaModel": True}
ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
ACTIVATION_NAMES = {"silu": "silu", "gelu": "gelu_pytorch_tanh"}
MUST_BE_OFF = (
    *("attention_bias", "mlp_bias", "use_bidirectional_attention"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)


def read_any_spec(folder: Path) -> ModelSpec | EncoderSpec:
    architecture, config = _read(folder, [*FAMILIES, *ENCODERS])
    if architecture in ENCODERS:
        return _encoder_spec(config, counts_from_padding=ENCODERS[architecture])
    return _decoder_spec(config, FAMILIES[architecture])


def read_spec(folder: Path) -> ModelSpec:
    """Read the spec of a decoder model. An encoder, such as BERT, raises SetupError."""
    architecture, config = _read(folder, FAMILIES)
    return _decoder_spec(config, FAMILIES[architecture])


def _read(folder: Path, architectures: Collection[str]) -> tuple[str, Any]:
    try:
        # Check the architecture before transformers reads the file. Otherwise an architecture that
        # transformers does not know would fail with an error that lists no supported ones.
        raw = json.loads((folder / "config.json").read_bytes())
        architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
        _require("architecture", architecture, architectures)
        if "quantization_config" in raw:
            method = (raw["quantization_config"] or {}).get("quant_method", "unnamed")
            raise SetupError(
                f"Quantised weights are not supported, and this model's are {method}; use the "
                "float32, bfloat16 or float16 weights, with --quantize int8 if memory is short"
            )
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except SetupError:
        raise
    except Exception as error:
        # The validators in transformers raise many unrelated types of error.
        raise SetupError(f"Cannot read {folder / 'config.json'}: {error}") from error
    return architecture, config.get_text_config()


def _decoder_spec(config: Any, family: Family) -> ModelSpec:
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    _require("hidden_act", activation, (ACTIVATION_NAMES[family.activation],))
    for name in MUST_BE_OFF:
        _require(name, getattr(config, name, None) or False, (False,))
    layers, heads = range(config.num_hidden_layers), config.num_attention_heads
    window = getattr(config, "sliding_window", None) if family.has_sliding_window else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" for _ in layers]
    rotates = getattr(config, "no_rope_layers", None) or [True for _ in layers]
    ropes = [_rope(config, family, kinds[i]) if rotates[i] else None for i in layers]
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=len(layers),
        num_heads=heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        max_context=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope=ropes[0],
        tied_embeddings=config.tie_word_embeddings,
        family=family,
        rope_overrides={i: rope for i, rope in enumerate(ropes) if rope != ropes[0]},
        windows={i: window for i in layers if window and kinds[i] == "sliding_attention"},
        query_scalar=getattr(config, "query_pre_attn_scalar", None),
        experts=_experts(config),
    )


def _rope(config: Any, family: Family, layer_type: str) -> Rope:
    rope: Rope = dict(config.rope_parameters.get(layer_type, config.rope_parameters))
    _require("rope_type", rope["rope_type"], ROPE_TYPES)
    if not family.allows_partial_rope:
        _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    _require("mscale_all_dim", rope.get("mscale_all_dim"), (None,))
    if rope["rope_type"] in ("longrope", "yarn") and not rope.get("factor"):
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def _experts(config: Any) -> ExpertsSpec | None:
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


def _encoder_spec(config: Any, *, counts_from_padding: bool) -> EncoderSpec:
    _require("hidden_act", config.hidden_act, ("gelu",))
    _require("is_decoder", getattr(config, "is_decoder", False), (False,))
    positions = getattr(config, "position_embedding_type", "absolute")
    _require("position_embedding_type", positions, ("absolute",))
    first_position = config.pad_token_id + 1 if counts_from_padding else 0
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
    )


def _require(name: str, value: object, supported: Collection[object]) -> None:
    if value not in list(supported):
        raise SetupError(
            f"The model's {name} is {value}; supported: {', '.join(map(str, supported))}"
        )
