"""Checks and loads a model whose layers, or whose vision tower, are transformers' own code."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpu_worker.engine.adapter.architecture import build_skeleton, read_adapted_spec
from gpu_worker.engine.adapter.attention import AttentionSwitch
from gpu_worker.engine.adapter.checkpoint import ModuleWeights
from gpu_worker.engine.adapter.encoder import AdaptedEncoder
from gpu_worker.engine.adapter.hollow import HollowBackend, HollowLoader, HollowWeights
from gpu_worker.engine.adapter.layers import WeightLoader
from gpu_worker.engine.adapter.model import AdaptedModel, AdapterPlan
from gpu_worker.engine.adapter.probe import describe_fault, find_plan, probe_images
from gpu_worker.engine.adapter.vision import TransformersTower, has_vision_tower, load_processor
from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.config.settings import has_processor
from gpu_worker.engine.config.spec import AdaptedSpec
from gpu_worker.engine.models.lora import read_updates
from gpu_worker.engine.models.weights import Progress, open_tensors, placeholders, read_index
from gpu_worker.engine.options import Quantization

log = logging.getLogger(__name__)


def check_without_weights(folder: Path, spec: AdaptedSpec, max_context: int) -> None:
    """Probe the model, and load it from the index of its weights, which checks their names."""
    find_plan(spec, max_context)
    if not (index := read_index(folder)):
        return
    model, is_quantized = build_skeleton(spec), spec.quantization is not None
    tensors = placeholders(index, is_quantized=is_quantized)
    with ModuleWeights(model, tensors, is_quantized=is_quantized) as weights:
        HollowLoader(spec, weights, HollowBackend()).load(model)


@torch.inference_mode()
def load_decoder(
    folder: Path,
    spec: AdaptedSpec,
    plan: AdapterPlan,
    backend: Backend,
    max_context: int,
    quantize: Quantization = "none",
    on_progress: Progress = lambda: None,
) -> AdaptedModel:
    model = _load(folder, spec, plan, backend, quantize, on_progress)
    return AdaptedModel(spec, plan, model, backend, max_context, quantize)


@torch.inference_mode()
def load_encoder(
    folder: Path, spec: AdaptedSpec, backend: Backend, quantize: Quantization, on_progress: Progress
) -> AdaptedEncoder:
    plan = find_plan(spec, spec.max_context)
    model = _load(folder, spec, plan, backend, quantize, on_progress)
    return AdaptedEncoder(spec, model, backend, allows_padding=plan.allows_padding)


@torch.inference_mode()
def load_tower(folder: Path, model: AdaptedModel, plan: AdapterPlan) -> TransformersTower | None:
    """Return the model's vision tower, or None if it has none that can be served."""
    if not (has_vision_tower(model.spec.config) and has_processor(folder)):
        return None
    try:
        processor = load_processor(folder, model.spec.config)
        probe_images(model.spec, plan, processor)
        tower = TransformersTower(model.transformer, processor, model.backend)
    except Exception as error:
        _warn_of_text_only(error)
        return None
    model.whole_image_layers = tower.whole_image_layers
    return tower


@torch.inference_mode()
def load_tower_alone(
    folder: Path, backend: Backend, quantize: Quantization, on_progress: Progress
) -> TransformersTower | None:
    """Load the vision tower of a model whose text model runs as one of the engine's families."""
    try:
        spec = read_adapted_spec(folder, "generate")
        processor = load_processor(folder, spec.config)
        model = build_skeleton(spec)
        hollow = HollowBackend(backend.device, backend.activation_dtype)
        weights = _open(folder, spec, model, on_progress)
        # The text model is never called, and its embeddings of an image's tokens are replaced.
        decoder = model.get_decoder()
        decoder.layers, model.lm_head = nn.ModuleList(), nn.Identity()
        HollowLoader(spec, HollowWeights(decoder, hollow.noise), hollow).load(decoder)
        WeightLoader(spec, weights, backend, quantize).load(model)
        AttentionSwitch(model)
        return TransformersTower(model, processor, backend)
    except Exception as error:
        _warn_of_text_only(error)
        return None


def _warn_of_text_only(error: Exception) -> None:
    log.debug("The vision tower cannot be used", exc_info=error)
    log.warning("The model will take no images, because %s.", describe_fault(error))


def _load(
    folder: Path,
    spec: AdaptedSpec,
    plan: AdapterPlan,
    backend: Backend,
    quantize: Quantization,
    on_progress: Progress,
) -> Any:
    model = build_skeleton(spec)
    with _open(folder, spec, model, on_progress) as weights:
        WeightLoader(spec, weights, backend, quantize).load(model, plan.mlps)
    return model


def _open(folder: Path, spec: AdaptedSpec, model: Any, on_progress: Progress) -> ModuleWeights:
    is_quantized = spec.quantization is not None
    tensors = open_tensors(folder)
    weights = ModuleWeights(model, tensors, is_quantized=is_quantized, on_progress=on_progress)
    return weights.merge(read_updates(folder))
