"""A start-up check of a GPU backend's kernels against the reference backend, on random inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.rope import rotary_table
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.errors import SetupError

# Each tolerance is the largest error allowed in a row, relative to the row's Euclidean norm.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Each tuple is one step, and gives the number of new tokens for each of three sequences. The steps
# are a prefill, decodes beside a chunked prefill, and decodes alone.
STEPS = ((2, 63, 250), (1, 1, 20), (1, 1, 1))
# A model with a sliding window is checked with this window, in tokens. The model's own is usually
# longer than the sequences in STEPS, and would mask nothing.
SHORT_WINDOW = 100

Steps = tuple[tuple[int, ...], ...]
Noise = Callable[..., Tensor]


@torch.inference_mode()
def require_agreement(backend: Backend, spec: ModelSpec, steps: Steps = STEPS) -> None:
    spec = replace(spec, num_layers=1)
    quantized = torch.int8 if backend.weight_dtype == torch.int8 else None
    reference = ReferenceBackend(backend.device, torch.float32, quantized)
    results = (_results(each, spec, steps, backend.dtype) for each in (backend, reference))
    for (kernel, actual), (_, expected) in zip(*results, strict=True):
        error = ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
        if not error < TOLERANCES[backend.dtype]:
            raise SetupError(
                f"disagrees with the reference by {error:.2%} in its {kernel}; "
                "try another version of it"
            )


def _results(
    backend: Backend, spec: ModelSpec, steps: Steps, precision: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator).to(precision)
        return values.to(backend.device, backend.dtype)

    hidden = spec.hidden_size
    norm, residual = backend.norm(noise(hidden), spec.norm_epsilon), noise(3, hidden)
    yield "norm", norm(residual, None)
    yield "norm", norm(residual, noise(3, hidden))
    yield "residual", residual
    gate, up = (noise(spec.intermediate_size, 64) / 8 for _ in range(2))
    gated = backend.gated(gate, up, spec.family.activation)
    for rows in (3, 70):
        yield "gated matmul", gated(noise(rows, 64))
    if spec.family.has_head_norms:
        head_norm = backend.grouped_norm(noise(spec.num_heads, spec.head_dim), spec.norm_epsilon)
        yield "grouped norm", head_norm(noise(3, (spec.num_heads + 1) * spec.head_dim))
    for attended in _attention_results(backend, spec, steps, noise):
        yield "attention", attended.view(-1, spec.head_dim)


def _attention_results(
    backend: Backend, spec: ModelSpec, steps: Steps, noise: Noise
) -> Iterator[Tensor]:
    device, count = backend.device, len(steps[0])
    longest = max(map(sum, zip(*steps, strict=True)))
    num_pages = count * -(-longest // backend.page_size)
    tables = torch.randperm(num_pages, generator=torch.Generator().manual_seed(0)).view(count, -1)
    cache, rotary = (
        backend.allocate_cache(spec, num_pages),
        rotary_table(spec.rope, spec.head_dim, longest).to(device),
    )
    lengths = torch.zeros(count)
    for new_tokens in steps:
        rows = sum(new_tokens)
        lengths = lengths + torch.tensor(new_tokens)
        step_input = StepInput(
            token_ids=torch.zeros(rows).to(device, torch.int32),
            query_starts=torch.tensor([0, *new_tokens]).cumsum(0).to(device, torch.int32),
            context_lengths=lengths.to(device, torch.int32),
            page_tables=tables.to(device, torch.int32),
            sampled_rows=torch.zeros(0).to(device, torch.int32),
            query_lengths=new_tokens,
        )
        qkv = noise(rows, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        for window in (0, SHORT_WINDOW) if spec.windows else (0,):
            yield cache.attention(step_input)(0, qkv, rotary, window)
