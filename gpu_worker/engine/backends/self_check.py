"""A start-up check of a GPU backend's kernels against the reference backend, on random inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.backends.base import PLAIN, Backend, DeltaInput, DeltaStates, Scoring
from gpu_worker.engine.backends.quantization import (
    FP8,
    SENSITIVE_SCHEMES,
    QuantizedWeight,
    ValueType,
    Weight,
    quantize,
)
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.rope import rotary_table
from gpu_worker.engine.config.spec import AdaptedSpec, ExpertsSpec, Heads, ModelSpec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.options import Quantization

# Each tolerance is the largest error allowed in a row, relative to the row's Euclidean norm.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# These are added where a backend rounds its activations, or its keys and values, to 8 bits.
ROUNDING_TOLERANCES = {"w8a8": 0.05, "fp8": 0.15, "cache": 0.03}
# Each tuple is one step, and gives the number of new tokens for each of three sequences. The steps
# are a prefill, decodes beside a chunked prefill, and decodes alone.
STEPS = ((2, 63, 270), (1, 1, 20), (1, 1, 1))
# A model with a sliding window is checked with this window, in tokens. The model's own is usually
# longer than the sequences in STEPS, and would mask nothing.
SHORT_WINDOW = 100
# With a GPU's shape of matrix, these numbers of rows reach every shape of tile in the matmul kernel
# on an H100, alone and for experts. The matrix is so deep that even a split tile takes several
# steps. Triton's interpreter would take minutes for it.
MATMUL_ROWS = (3, 24, 50, 100, 300, 600, 1030)
EXPERT_ROWS = (10, 40, 90, 150, 400)
MATRIX_SHAPES = {"cuda": (3072, 4096), "cpu": (512, 256)}
WIDTH, SCALED_BLOCK = 256, 128
# Each row has a temperature, top_k, top_p, min_p and a draw.
FILTERS = ((0, 0, 1, 0, 1), (1, 0, 1, 0, 0.3), (0.7, 20, 0.8, 0, 0.9), (1.5, 0, 0.9, 0.01, 0.6))

Steps = tuple[tuple[int, ...], ...]
Noise = Callable[..., Tensor]
Results = Iterator[tuple[str, Tensor]]
# A form puts a dense matrix into one of the formats that the kernels read.
Form = Callable[[Tensor], Weight]


class KernelUses(NamedTuple):
    """The kernels that a model calls through the adapter, beyond norms and plain matmuls."""

    heads: Sequence[Heads]
    # Its attention has sinks, a cap on its scores, or images that are seen whole.
    has_scoring: bool
    has_stacks: bool
    # Each has the numbers of key heads and value heads of a gated delta rule, and then their sizes.
    deltas: Sequence[tuple[int, int, int, int]]

    def stand_in(self, spec: AdaptedSpec) -> ModelSpec:
        """Return a small model for the checks that every model gets."""
        return ModelSpec(
            vocab_size=1,
            hidden_size=spec.hidden_size,
            intermediate_size=WIDTH,
            num_layers=1,
            num_heads=2,
            num_kv_heads=1,
            head_dim=16,
            max_context=spec.max_context,
            norm_epsilon=1e-6,
            rope=None,
            tied_embeddings=True,
            quantization=spec.quantization,
        )


@torch.inference_mode()
def require_agreement(
    backend: Backend,
    spec: ModelSpec,
    scheme: Quantization = "none",
    steps: Steps = STEPS,
    uses: KernelUses | None = None,
) -> None:
    """Check the kernels that a model uses. `scheme` is that of --quantize."""
    has_int8_cache = backend.kv_dtype == torch.int8
    reference = ReferenceBackend(
        backend.device, torch.float32, torch.int8 if has_int8_cache else None
    )
    forms = _forms_of(spec, scheme)
    both = (
        kernel_results(b, spec, forms, steps, backend.dtype, uses) for b in (backend, reference)
    )
    for (kernel, actual), (_, expected) in zip(*both, strict=True):
        error = ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
        rounded = "cache" if has_int8_cache and kernel == "attention" else kernel.split()[0]
        if not error < TOLERANCES[backend.dtype] + ROUNDING_TOLERANCES.get(rounded, 0):
            raise SetupError(
                f"disagrees with the reference by {error:.2%} in its {kernel}; "
                "try another version of it"
            )


def kernel_results(
    backend: Backend,
    spec: ModelSpec,
    forms: dict[str, Form],
    steps: Steps,
    precision: torch.dtype,
    uses: KernelUses | None = None,
) -> Results:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator).to(precision)
        return values.to(backend.device, backend.activation_dtype)

    hidden = spec.hidden_size
    norm, residual = backend.norm(noise(hidden), spec.norm_epsilon), noise(3, hidden)
    yield "norm", norm(residual, None)
    yield "norm", norm(residual, noise(3, hidden))
    yield "residual", residual
    columns, depth = MATRIX_SHAPES[backend.device.type]
    for name, form in forms.items():
        prefix = "" if name == "none" else f"{name} "
        # The root of a power of four divides exactly, so both backends round the same weights.
        gated = backend.gated(form(noise(columns, depth) / depth**0.5), spec.family.activation)
        for rows in MATMUL_ROWS:
            yield f"{prefix}gated matmul", gated(noise(rows, depth))
        if uses and uses.has_stacks:
            stack = backend.stack([form(noise(WIDTH, WIDTH) / 16) for _ in range(3)])
            for rows in EXPERT_ROWS:
                chosen = torch.arange(2 * rows, device=backend.device).view(rows, 2).square() % 3
                yield f"{prefix}experts", stack(noise(rows, WIDTH), chosen)
        if spec.experts:
            for mixed in _experts_results(backend, spec, spec.experts, form, noise):
                yield f"{prefix}experts", mixed
    if spec.family.has_head_norms:
        head_norm = backend.grouped_norm(noise(spec.num_heads, spec.head_dim), spec.norm_epsilon)
        yield "grouped norm", head_norm(noise(3, (spec.num_heads + 1) * spec.head_dim))
    rotary = rotary_table(spec.rope, spec.head_dim, sum(map(max, steps))).to(backend.device)
    sees_images = bool(spec.family.prefix)
    for window in (0, SHORT_WINDOW) if spec.windows else (0,):
        for scoring in (PLAIN, Scoring(looks_ahead=True))[: 1 + sees_images]:
            yield from _attention_results(backend, spec, window, steps, noise, rotary, scoring)
    if uses:
        for heads in uses.heads:
            rich = Scoring(2, noise(heads.num_heads).float(), looks_ahead=True)
            for window, scoring in (
                (0, PLAIN),
                (SHORT_WINDOW, rich if uses.has_scoring else PLAIN),
            ):
                yield from _attention_results(backend, heads, window, steps, noise, None, scoring)
        for sizes in uses.deltas:
            yield from _delta_results(backend, sizes, noise)
    yield from _sampling_results(backend)


def _forms_of(spec: ModelSpec, scheme: Quantization) -> dict[str, Form]:
    """Return forms that take the paths through the kernels that the model's weights may take."""
    if not (stored := spec.quantization):
        head = SENSITIVE_SCHEMES[scheme]
        return {each: partial(quantize, scheme=each) for each in (scheme, head)}
    if stored.packing == "mxfp4":
        return {"none": partial(quantize, scheme="none"), "fp4": _as_fp4}
    schemes: list[Quantization] = ["w8a8", "fp8"] if stored.rounds_activations else ["int4"]
    forms: dict[str, Form] = {each: partial(quantize, scheme=each) for each in (*schemes, "int8")}
    value_type: ValueType = "int4" if stored.bits == 4 else "int8"
    forms[f"{value_type} act-order, with zero points"] = partial(_with_scattered_groups, value_type)
    if stored.rounds_activations and stored.blocks:
        forms["fp8 block-scaled"] = _with_block_scales
    return forms


def _with_scattered_groups(value_type: ValueType, weight: Tensor) -> Weight:
    columns = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    rounded = quantize(weight, "int4")[:, columns]
    assert isinstance(rounded, QuantizedWeight)
    zeros = rounded.values[:, : rounded.scales.shape[1]] // 4
    return replace(rounded, value_type=value_type, zeros=zeros)


def _as_fp4(weight: Tensor) -> Weight:
    rounded = quantize(weight, "int4")
    assert isinstance(rounded, QuantizedWeight)
    return replace(rounded, value_type="fp4")


def _with_block_scales(weight: Tensor) -> Weight:
    values, (rows, columns) = (weight * 16).to(FP8).view(torch.int8), weight.shape
    scales = torch.arange(rows * columns // SCALED_BLOCK, device=weight.device) % 3 / 32 + 1 / 32
    groups = torch.arange(columns) // SCALED_BLOCK
    return QuantizedWeight("fp8", values, scales.view(rows, -1), None, groups, True)


def _experts_results(
    backend: Backend, spec: ModelSpec, experts: ExpertsSpec, form: Form, noise: Noise
) -> Iterator[Tensor]:
    few = replace(experts, count=3, per_token=2)
    gate_ups = [form(noise(WIDTH, WIDTH) / 16) for _ in range(few.count)]
    downs = [form(noise(WIDTH, WIDTH // 2) / 16) for _ in range(few.count)]
    # The router copies a row's first features, which lie far apart. So rounding cannot change
    # which experts are chosen.
    router = torch.eye(few.count, WIDTH)
    mix = backend.experts(few, spec.family.activation, router, gate_ups, downs)
    for rows in EXPERT_ROWS:
        x = noise(rows, WIDTH)
        x[:, : few.count] = x[:, : few.count].float().argsort(stable=True) / 2
        yield mix(x)


def _attention_results(
    backend: Backend,
    spec: Heads,
    window: int,
    steps: Steps,
    noise: Noise,
    rotary: Tensor | None,
    scoring: Scoring,
) -> Results:
    lengths, size = np.cumsum(steps, axis=0), backend.page_size
    count, longest = lengths.shape[1], int(lengths.max())
    num_pages = count * -(-longest // size)
    tables = np.random.default_rng(0).permutation(num_pages).reshape(count, 1, -1)
    cache = backend.allocate_cache(spec, CacheLayout((window,), 1, ((0, 0),)), num_pages)

    def attend(step: StepInput) -> tuple[str, Tensor]:
        qkv = noise(len(step.token_ids), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        if scoring.looks_ahead:
            # The rows of a prefill form images of up to 40 tokens each.
            left = step.query_starts[1:].repeat(step.query_lengths) - np.arange(len(qkv)) - 1
            step = replace(step, lookahead=(left % 40).astype(np.int32))
        return "attention", cache.attention(step)(0, qkv, rotary, scoring).view(-1, spec.head_dim)

    for new_tokens, context_lengths in zip(steps, lengths, strict=True):
        yield attend(StepInput.of([0] * sum(new_tokens), new_tokens, context_lengths, tables))
    # Two sequences then continue from a shared prefix, which fills whole pages on every backend.
    if (shared := int(lengths[-1, -1]) // 256 * 256) and count > 1:
        tables[0, :, : shared // size] = tables[-1, :, : shared // size]
        yield attend(StepInput.of([0, 0], [1, 1], [shared + 1] * 2, tables[[0, -1]]))


def _delta_results(backend: Backend, sizes: tuple[int, int, int, int], noise: Noise) -> Results:
    key_heads, heads, key_dim, value_dim = sizes
    channels, device = 2 * key_heads * key_dim + heads * value_dim, backend.device
    shapes = (2, 3, channels), (2, heads, key_dim, value_dim)
    states = DeltaStates(*(torch.zeros(shape, device=device) for shape in shapes))
    taps = noise(4, channels).float()
    for lengths in ((2, 9), (1, 1)):
        rows = sum(lengths)
        step = StepInput.of([0] * rows, lengths, lengths, np.zeros((2, 1, 1)))
        decays, rates = (noise(rows, heads).float().sigmoid() for _ in range(2))
        inputs = DeltaInput(noise(rows, channels), decays, rates)
        yield "gated delta rule", backend.gated_delta(inputs, taps, states, step)


def _sampling_results(backend: Backend) -> Results:
    # These logits are the same for every model. No draw is so near a boundary that rounding counts.
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(len(FILTERS), 5000, generator=generator) * 4).to(backend.device)
    counts = torch.arange(logits.shape[1], device=logits.device).int().remainder(7).unsqueeze(0)
    backend.penalize(logits, counts, np.array([[2, 0, 1.2, 0.3, 0.1]]))
    yield "penalties", logits.clone()
    tokens = backend.sample(logits, np.array(FILTERS, np.float32))
    yield "sampler", torch.nn.functional.one_hot(tokens, logits.shape[1]).float()
    # Among equally likely tokens, a draw lands far into the row, past the kernel's first block.
    tokens = backend.sample(
        torch.zeros_like(logits[:1]), np.array([[1, 0, 1, 0, 0.7001]], np.float32)
    )
    yield "sampler", torch.nn.functional.one_hot(tokens, logits.shape[1]).float()
