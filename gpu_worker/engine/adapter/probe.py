"""Finds how a model can be served, by comparing each way with transformers' own results.

The comparison uses a hollow model, so it needs no weights and is exact whatever the device and
dtype. A model for which no way agrees is refused, and so no list of architectures is needed.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import DynamicCache
from transformers import logging as transformers_logging

from gpu_worker.engine.adapter.attention import AttentionSwitch, AttentionTracer, attend_plainly
from gpu_worker.engine.adapter.encoder import AdaptedEncoder
from gpu_worker.engine.adapter.fusions import find_mlps
from gpu_worker.engine.adapter.hollow import HollowBackend, build_hollow
from gpu_worker.engine.adapter.layers import is_experts
from gpu_worker.engine.adapter.model import AdaptedModel, AdapterPlan
from gpu_worker.engine.adapter.own_attention import trace_shapes
from gpu_worker.engine.adapter.recurrent import GatedDeltaLayer, cache_parameter, tracing_states
from gpu_worker.engine.adapter.vision import TransformersTower, has_vision_tower, tower_blocks
from gpu_worker.engine.backends.self_check import KernelUses
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import AdaptedSpec
from gpu_worker.engine.core.sequence import Chunk, Sequence
from gpu_worker.engine.errors import ProbeFailure, UnsupportedModel
from gpu_worker.engine.executor.images import EncodedImage, with_images
from gpu_worker.engine.request import PromptImage, Request

log = logging.getLogger(__name__)

# Each tuple is one step, and gives the number of new tokens for each of three sequences. The steps
# are prefills, decodes beside a prefill that goes on, and decodes alone.
STEPS = ((2, 5, 9), (1, 1, 9), (1, 1, 1))
TRACED_TOKENS = 4
TOLERANCE = 1e-3  # This is the largest error in a row of results, relative to its Euclidean norm.

Tracer = Callable[[Any, Tensor], AdapterPlan]


@contextmanager
def _probing() -> Iterator[None]:
    """Hide transformers' warnings, which would be about inputs and code that are never served."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        with torch.inference_mode():
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)


@_probing()
def find_plan(spec: AdaptedSpec, max_context: int) -> AdapterPlan:
    """Return the fastest plan that gives transformers' results, or raise UnsupportedModel."""
    backend = HollowBackend()
    if spec.task != "generate":
        return _find_encoder_plan(spec, backend)
    failures, crashes = list[str](), list[str]()
    for trace, variant in _candidates(max_context):
        try:
            model = build_hollow(spec, backend)
            texts = _texts(spec.vocab_size)
            _set_eager(model)
            expected = [model(input_ids=text[None], use_cache=False).logits[0] for text in texts]
            mlps = find_mlps(model)
            plan = replace(trace(model, texts[-1][None, :TRACED_TOKENS]), **variant)
            if plan.is_stepwise and not plan.recurrent:
                continue
            adapted = AdaptedModel(spec, plan, model, backend, max_context)
            for actual, wanted in zip(_run_in_steps(adapted, texts), expected, strict=True):
                _require_close(actual, wanted[:, : spec.vocab_size])
            return replace(plan, mlps=mlps, uses=_kernel_uses(model, plan))
        except Exception as error:  # A model's code may raise anything on inputs that it dislikes.
            log.debug("A way to serve %s does not work", spec.architecture, exc_info=True)
            (failures if isinstance(error, ProbeFailure) else crashes).append(describe_fault(error))
    # The probe's own finding says more than an error from inside the model's code.
    raise UnsupportedModel(spec.architecture, (failures or crashes)[0])


@_probing()
def probe_images(spec: AdaptedSpec, plan: AdapterPlan, processor: Any) -> None:
    """Raise an error unless images that are encoded apart give the whole model's results."""
    if plan.own_attention:
        raise ProbeFailure("it keeps its own attention")
    model = build_hollow(spec, backend := HollowBackend())
    _set_eager(model)
    for block in tower_blocks(model):
        # What the tower's blocks compute does not matter here, and would take long.
        block.forward = lambda hidden_states, *_, **__: hidden_states
    tower = TransformersTower(model, processor, backend)
    if getattr(processor.image_processor, "do_image_splitting", False):
        tower.processor_options = {"do_image_splitting": False}
    pixels = np.random.default_rng(0).integers(256, size=(84, 140, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels), Image.fromarray(pixels[:, :56])]
    inputs = tower.process(f"a{tower.tokens.marker}b\n{tower.tokens.marker}c d e", images)
    text = "a{}b\n{}c d e".format(*(tower.text_for(image.size) for image in images))
    ids = inputs["input_ids"][0].tolist()
    if ids != processor.tokenizer.encode(text, add_special_tokens=False):
        raise ProbeFailure("its processor writes an image's tokens according to their context")
    expected = model(**inputs, use_cache=False, logits_to_keep=2).logits[0, -2:, : spec.vocab_size]

    adapted = AdaptedModel(spec, plan, model, backend, spec.max_context)
    encoded = list(map(tower.encode_pixels, images))
    adapted.whole_image_layers = tower.whole_image_layers
    _require_close(_run_with_images(adapted, ids, tower.tokens.placeholder, encoded), expected)


def _set_eager(model: Any) -> None:
    """Choose transformers' plainest attention, which is the only one that every model has."""
    model.config._attn_implementation = "eager"


def _require_close(actual: Tensor, expected: Tensor) -> None:
    # A model may rule some tokens out with a huge negative logit, which would hide any error.
    actual, expected = actual.clamp(min=-1e4), expected.clamp(min=-1e4)
    size = (expected * (expected > -1e4)).norm(dim=-1)
    if (
        actual.shape != expected.shape
        or not ((actual - expected).norm(dim=-1) < TOLERANCE * size).all()
    ):
        raise ProbeFailure("its results change when its input is batched or cut into chunks")


def describe_fault(error: Exception) -> str:
    if isinstance(error, ProbeFailure):
        return str(error)
    text = str(error).partition("\n")[0].rstrip(".")
    return f"it fails with {type(error).__name__}: {text:.200}"


def _find_encoder_plan(spec: AdaptedSpec, backend: HollowBackend) -> AdapterPlan:
    requests = [Request("", text.tolist(), 0) for text in _texts(spec.vocab_size)]
    try:
        model = build_hollow(spec, backend)
        mlps = find_mlps(model)
        alone = AdaptedEncoder(spec, model, backend, allows_padding=False).encode(requests)
    except Exception as error:
        raise UnsupportedModel(spec.architecture, describe_fault(error)) from error
    try:
        padded = AdaptedEncoder(spec, model, backend, allows_padding=True).encode(requests)
        _require_close(padded.flatten(), alone.flatten())
    except ValueError:
        return AdapterPlan(mlps=mlps)
    return AdapterPlan(mlps=mlps, allows_padding=True)


def _kernel_uses(model: Any, plan: AdapterPlan) -> KernelUses:
    deltas = filter(GatedDeltaLayer.suits, model.modules())
    return KernelUses(
        heads=sorted({call.shape for call in plan.attention}),
        has_scoring=has_vision_tower(model.config) or any(c.has_scoring for c in plan.attention),
        has_stacks=any(map(is_experts, model.modules())),
        deltas=sorted({(m.num_k_heads, m.num_v_heads, m.head_k_dim, m.head_v_dim) for m in deltas}),
    )


def _candidates(max_context: int) -> Iterator[tuple[Tracer, dict[str, Any]]]:
    for is_stepwise in (False, True):
        yield partial(_trace_paged, max_context), {"is_stepwise": is_stepwise}
    for allows_padding in (True, False):
        yield _trace_own_attention, {"allows_padding": allows_padding}


def _texts(vocab_size: int) -> list[Tensor]:
    """Return random tokens from the middle of the vocabulary, where few are special."""
    generator, low = torch.Generator().manual_seed(0), vocab_size // 4
    lengths = np.sum(STEPS, axis=0)
    return [torch.randint(low, 2 * low, (length,), generator=generator) for length in lengths]


def _trace_own_attention(model: Any, token_ids: Tensor) -> AdapterPlan:
    return AdapterPlan(own_attention=trace_shapes(model, token_ids))


def _trace_paged(max_context: int, model: Any, token_ids: Tensor) -> AdapterPlan:
    switch, name = AttentionSwitch(model), cache_parameter(model) or ""
    # High positions expose a model that takes its positions from its cache, not `position_ids`.
    first = max(max_context - 1 - token_ids.shape[1], 0)
    positions = first + torch.arange(token_ids.shape[1]).unsqueeze(0)
    run = partial(model, input_ids=token_ids, position_ids=positions)
    switch.function = attend_plainly
    uncached = run(use_cache=False).logits[0]

    switch.function = tracer = AttentionTracer(length := max(max_context, 8))
    cache: Any = DynamicCache(config=model.config)
    cache.get_seq_length, cache.get_mask_sizes = lambda *_, **__: first, lambda *_: (length, 0)
    with tracing_states(model, cache) as recurrent:
        _require_close(uncached, run(use_cache=True, **{name: cache}).logits[0])
    if not (tracer.calls or recurrent):
        raise ProbeFailure("it does not use transformers' attention interface")
    return AdapterPlan(attention=tracer.calls, recurrent=recurrent)


def _run_in_steps(model: AdaptedModel, texts: list[Tensor]) -> list[Tensor]:
    """Return the logits of all the texts' tokens."""
    ends, count = np.cumsum(STEPS, axis=0), len(texts)
    shape = count, len(model.layout.windows), -(-int(ends.max()) // model.backend.page_size)
    tables = np.arange(np.prod(shape)).reshape(shape)
    forward, results = model.allocate_cache(tables.size, count), []
    for lengths, stops in zip(STEPS, ends, strict=True):
        ids = torch.cat([t[e - n : e] for t, n, e in zip(texts, lengths, stops, strict=True)])
        step = StepInput.of(ids.numpy(), lengths, stops, tables, range(len(ids)))
        results.append(forward(ids, step).split(lengths))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _run_with_images(
    model: AdaptedModel, ids: list[int], placeholder: int, encoded: list[EncodedImage]
) -> Tensor:
    """Return the logits of a prompt's last two tokens, of which the second is a decode."""
    starts = [ids.index(placeholder)]
    starts.append(ids.index(placeholder, starts[0] + encoded[0].length))
    images = (PromptImage(b"", b"", n, e.length) for n, e in zip(starts, encoded, strict=True))
    sequence = Sequence(Request("", ids, 1, images=tuple(images)), 0, len(ids), ids)
    sequence.attach(encoded)
    shape = 1, len(model.layout.windows), -(-len(ids) // model.backend.page_size)
    tables, results = np.arange(np.prod(shape)).reshape(shape), []
    forward = model.allocate_cache(tables.size, 1)
    for start, end in ((0, len(ids) - 1), (len(ids) - 1, len(ids))):
        step = StepInput.of(ids[start:end], [end - start], [end], tables, [end - start - 1])
        step = with_images(step, [Chunk(sequence, start, end, True)])
        results.append(forward(torch.from_numpy(step.token_ids), step))
    return torch.cat(results)
