"""Whether a model fits its device, and how many pages of KV cache fit beside it."""

from dataclasses import dataclass
from typing import Self

import torch

from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import EncoderSpec, ModelSpec
from gpu_worker.engine.core.sequence import Chunk, Sequence
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor import cuda_graphs
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.options import EngineOptions, StepLimits
from gpu_worker.engine.request import Request, Sampling

MIB = 2**20
# A CPU's memory is shared with the database, other workers and the page cache.
CACHE_SHARE_OF_FREE_MEMORY = 1 / 3
# For what the driver holds outside torch: kernels as they load, and the graphs' commands.
DRIVER_RESERVE = 768 * MIB


@dataclass(frozen=True)
class GpuMemory:
    """In bytes."""

    total: int
    free: int
    ours: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return cls(total, free, torch.cuda.memory_reserved(device))

    def room(self, fraction: float) -> int:
        """What we may still take: the rest of our share, if no other program has it."""
        return max(0, min(int(self.total * fraction) - self.ours, self.free - DRIVER_RESERVE))


def require_room_for_model(
    spec: ModelSpec | EncoderSpec, backend: Backend, options: EngineOptions
) -> None:
    needed = spec.num_parameters * backend.weight_dtype.itemsize
    if backend.device.type == "cpu":
        _require(needed, machine.free_memory(), "The model", "choose a smaller model")
    else:
        memory = GpuMemory.of(backend.device)
        advice = (
            f"{backend.device} has {memory.total // MIB:,} MiB, {memory.free // MIB:,} of them "
            "unused; choose a smaller model or --dtype, or raise --gpu-memory-fraction"
        )
        _require(needed, memory.room(options.gpu_memory_fraction), "The model", advice)


def count_pages(
    model: Decoder, limits: StepLimits, options: EngineOptions, draft: Decoder | None = None
) -> int:
    """A draft model's cache holds as many tokens, within the same memory."""
    backend = model.backend
    if backend.device.type == "cpu":
        room = machine.free_memory()
        default = int(room * CACHE_SHARE_OF_FREE_MEMORY)
        advice = "raise --kv-cache-mb"
    else:
        room = default = _gpu_room_beside_a_step(model, limits, options)
        advice = "raise --kv-cache-mb or --gpu-memory-fraction, or lower --max-batch-tokens"
    values = model.spec.kv_values_per_token + (draft.spec.kv_values_per_token if draft else 0)
    page_bytes = backend.page_size * values * backend.dtype.itemsize
    if options.kv_cache_mb:
        _require(options.kv_cache_mb * MIB, room, "--kv-cache-mb", "lower it")
        num_pages = options.kv_cache_mb * MIB // page_bytes
    else:
        full_batch = limits.sequences * (model.max_context // backend.page_size + 2)
        num_pages = min(default // page_bytes, full_batch)
    if num_pages == 0:
        raise SetupError(
            f"The KV cache is smaller than one page ({page_bytes / MIB:.1f} MiB); {advice}"
        )
    return num_pages


@torch.inference_mode()
def run_largest_step(model: Decoder, limits: StepLimits) -> None:
    """The most tokens and the most sequences, each sampled the costliest way, all on one page."""
    count = limits.sampled_rows
    length = min(-(-limits.tokens // count), model.max_context)
    request = Request("", [0] * length, 1, Sampling(temperature=1, top_p=0.9))
    pages = [0] * -(-length // model.backend.page_size)
    sequence = Sequence(request, 0, length + 1, request.prompt, pages=pages)
    batch = StepInput.of([Chunk(sequence, 0, length, samples=True)] * count, model.backend.device)
    runner = ModelRunner(model, num_pages=1)
    runner.sample(runner.forward(batch), [sequence] * count)


def _gpu_room_beside_a_step(model: Decoder, limits: StepLimits, options: EngineOptions) -> int:
    device = model.backend.device
    before = GpuMemory.of(device).ours
    torch.cuda.reset_peak_memory_stats(device)
    run_largest_step(model, limits)
    step = torch.cuda.max_memory_reserved(device) - before
    # Graphs keep memory of their own: float32 logits, and less than that again for activations.
    recorded = 2 * min(limits.sequences, cuda_graphs.MOST_ROWS) * model.spec.vocab_size * 4
    return max(0, GpuMemory.of(device).room(options.gpu_memory_fraction) - step - recorded)


def _require(needed: int, free: int, what: str, advice: str) -> None:
    if needed > free:
        raise SetupError(
            f"{what} needs {needed // MIB:,} MiB, and {free // MIB:,} MiB is free for it; {advice}"
        )
