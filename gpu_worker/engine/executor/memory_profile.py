"""Checks that a model fits its device, and counts the KV cache pages that fit beside it."""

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
# On a CPU, the KV cache takes at most this share of the free memory by default. The rest is left
# for the database, other workers and the operating system's file cache.
CACHE_SHARE_OF_FREE_MEMORY = 1 / 3
# The CUDA driver needs memory outside torch, for loaded kernels and for captured graphs.
DRIVER_RESERVE = 768 * MIB


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's memory in bytes. `reserved` is what torch already holds in this process."""

    total: int
    free: int
    reserved: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return cls(total, free, torch.cuda.memory_reserved(device))

    def available(self, fraction: float) -> int:
        """Return how many more bytes this process may take.

        The process is limited to `fraction` of the GPU, and to what other programs have left free.
        """
        return max(0, min(int(self.total * fraction) - self.reserved, self.free - DRIVER_RESERVE))


def require_memory_for_model(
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
        _require(needed, memory.available(options.gpu_memory_fraction), "The model", advice)


def count_pages(
    model: Decoder, limits: StepLimits, options: EngineOptions, draft: Decoder | None = None
) -> int:
    """Return how many pages the KV cache should have.

    A draft model's cache holds the same number of tokens, and comes out of the same memory.
    """
    backend = model.backend
    if backend.device.type == "cpu":
        available = machine.free_memory()
        default = int(available * CACHE_SHARE_OF_FREE_MEMORY)
        advice = "raise --kv-cache-mb"
    else:
        available = default = _profile_gpu_memory(model, limits, options)
        advice = "raise --kv-cache-mb or --gpu-memory-fraction, or lower --max-batch-tokens"
    values = model.spec.kv_values_per_token + (draft.spec.kv_values_per_token if draft else 0)
    page_bytes = backend.page_size * values * backend.dtype.itemsize
    if options.kv_cache_mb:
        _require(options.kv_cache_mb * MIB, available, "--kv-cache-mb", "lower it")
        num_pages = options.kv_cache_mb * MIB // page_bytes
    else:
        max_useful_pages = limits.sequences * (model.max_context // backend.page_size + 2)
        num_pages = min(default // page_bytes, max_useful_pages)
    if num_pages == 0:
        raise SetupError(
            f"The KV cache is smaller than one page ({page_bytes / MIB:.1f} MiB); {advice}"
        )
    return num_pages


@torch.inference_mode()
def run_largest_step(model: Decoder, limits: StepLimits) -> None:
    """Run a dummy step as large as the limits allow, so that its peak memory can be measured.

    The sequences use top-p, the kind of sampling that needs the most memory. They all write to one
    KV cache page, so that the cache adds almost nothing to the measurement.
    """
    count = limits.sampled_rows
    length = min(-(-limits.tokens // count), model.max_context)
    request = Request("", [0] * length, 1, Sampling(temperature=1, top_p=0.9))
    pages = [0] * -(-length // model.backend.page_size)
    sequence = Sequence(request, 0, length + 1, request.prompt, pages=pages)
    chunks = [Chunk(sequence, 0, length, samples=True)] * count
    step_input = StepInput.of(chunks, model.backend.device)
    runner = ModelRunner(model, num_pages=1)
    runner.sample(runner.forward(step_input), [sequence] * count)


def _profile_gpu_memory(model: Decoder, limits: StepLimits, options: EngineOptions) -> int:
    """Return the GPU bytes left for the KV cache after the largest step and the CUDA graphs."""
    device = model.backend.device
    before = GpuMemory.of(device).reserved
    torch.cuda.reset_peak_memory_stats(device)
    run_largest_step(model, limits)
    step_bytes = torch.cuda.max_memory_reserved(device) - before
    # CUDA graphs keep their own float32 logits. Allow as much again for their activations.
    graph_batch_size = min(limits.sequences, cuda_graphs.MAX_GRAPH_BATCH_SIZE)
    graph_bytes = 2 * graph_batch_size * model.spec.vocab_size * 4
    available = GpuMemory.of(device).available(options.gpu_memory_fraction)
    return max(0, available - step_bytes - graph_bytes)


def _require(needed: int, free: int, what: str, advice: str) -> None:
    if needed > free:
        raise SetupError(
            f"{what} needs {needed // MIB:,} MiB, and {free // MIB:,} MiB is free for it; {advice}"
        )
