"""Finds transformers' class for a model folder, and builds the model without its weights."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from gpu_worker.engine.config.quantization import read_quantization
from gpu_worker.engine.config.reader import limits_of_unimplemented, longest_context, tightest_limit
from gpu_worker.engine.config.settings import read_plain_config
from gpu_worker.engine.config.spec import AdaptedSpec, Rope, Task
from gpu_worker.engine.errors import UnsupportedModel

CAUSAL_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
GENERATORS = {
    *CAUSAL_CLASSES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
}
# Any other type of layer is refused. Sparse attention, for one, differs from the usual kind only in
# contexts that are far longer than those of the probe.
LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention", "linear_attention"),
    *("hybrid", "hybrid_sliding", "conv", "moe", "mlp"),
}
CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# A model that states no context, such as Mamba, gets the first by default and allows the second.
USUAL_CONTEXT, LONGEST_CONTEXT = 4096, 2**20


def read_adapted_spec(folder: Path, task: Task) -> AdaptedSpec:
    """Describe a model from its config alone. Raise SetupError if transformers lacks its class."""
    architecture, config = read_plain_config(folder)
    quantization = read_quantization(config)
    del config.quantization_config
    model_class = _class_for(architecture, config, task)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    try:
        model, text = _on_meta_device(model_class, config), config.get_text_config()
    except Exception as error:  # A model's code may raise anything, or need another library.
        cause = " ".join(str(error).split())
        raise UnsupportedModel(
            architecture, f"transformers cannot build it: {cause:.300}"
        ) from error
    unknown = set(getattr(text, "layer_types", None) or ()) - LAYER_TYPES
    if task == "generate" and unknown:
        raise UnsupportedModel(architecture, f"it has layers of the type {min(unknown)}")
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    head = model.get_output_embeddings() if task == "generate" else None
    tables |= {head.weight} if head is not None else set()
    stated = next((n for name in CONTEXT_NAMES if (n := getattr(text, name, 0) or 0) > 0), 0)
    stated -= _skipped_positions(model)
    ropes = list(_ropes_of(text))
    longest = min(longest_context(stated or LONGEST_CONTEXT, rope) for rope in ropes or [{}])
    limits = limits_of_unimplemented(text, []) | _limits_of_changing_rope(ropes)
    if getattr(text, "attn_temperature_tuning", False):
        # Llama 4 would scale a query by its row in the step, in place of its position. The scale is
        # 1 below `floor_scale`, so the context ends there and the scaling is turned off.
        limits["attn_temperature_tuning"] = text.floor_scale - 1
        text.attn_temperature_tuning = False
    max_context, limited_by = tightest_limit(longest, limits)
    return AdaptedSpec(
        architecture=architecture,
        task=task,
        model_class=model_class,
        config=config,
        vocab_size=text.vocab_size if head is None else min(text.vocab_size, len(head.weight)),
        hidden_size=model.get_input_embeddings().weight.shape[1],
        max_context=max_context,
        default_context=min(max_context, stated or USUAL_CONTEXT),
        context_limited_by=limited_by,
        num_parameters=sum(parameter.numel() for parameter in model.parameters()),
        num_embedding_parameters=sum(table.numel() for table in tables),
        quantization=quantization,
    )


def build_skeleton(spec: AdaptedSpec) -> Any:
    """Return the model in float32, with its buffers computed and its parameters still missing."""
    model = _on_meta_device(spec.model_class, spec.config)
    if spec.task == "embed" and getattr(model, "pooler", None) is not None:
        model.pooler = None  # No sentence embedding uses it, so its weights may be missing.
    # A few models make parameters in ways that ignore the device, and those must be loaded too.
    for module in model.to("meta").modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    # Each model computes its buffers here, as it does when transformers loads it.
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def _on_meta_device(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class._from_config(copy.deepcopy(config), dtype=torch.float32)


def _class_for(architecture: str, config: Any, task: Task) -> Any:
    name: Any = architecture
    if not hasattr(transformers, architecture):
        # Some model types are aliases of another. Any other unknown class is a checkpoint's own.
        name = CAUSAL_CLASSES.get(config.model_type)
        if not name or getattr(transformers, name).config_class.model_type == config.model_type:
            raise UnsupportedModel(architecture, "its code is not in transformers")
    if task == "embed":
        # sentence-transformers runs a model without its head, and T5 without its decoder.
        encoders = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        is_half = config.is_encoder_decoder or architecture.endswith("EncoderModel")
        name = (encoders if is_half else modeling_auto.MODEL_MAPPING_NAMES).get(config.model_type)
    elif task == "generate" and (name not in GENERATORS or config.is_encoder_decoder):
        name = None
    if not name:
        raise UnsupportedModel(
            architecture,
            "it is not a decoder, a classifier of texts or a sentence-transformers model",
        )
    return getattr(transformers, name)


def _skipped_positions(model: nn.Module) -> int:
    """Return how many rows of its table of positions a model such as RoBERTa never uses."""
    tables = (m for name, m in model.named_modules() if name.endswith("position_embeddings"))
    paddings = (getattr(table, "padding_idx", None) for table in tables)
    return max((padding + 1 for padding in paddings if padding is not None), default=0)


def _ropes_of(config: Any) -> Iterator[Rope]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [parameters]:
        yield {name: value for name, value in rope.items() if value is not None}


def _limits_of_changing_rope(ropes: list[Rope]) -> dict[str, int]:
    """Past its original context, LongRoPE would change for all the sequences in a step."""
    originals = [
        rope["original_max_position_embeddings"]
        for rope in ropes
        if rope.get("rope_type") == "longrope"
    ]
    return {"LongRoPE": min(originals)} if originals else {}
