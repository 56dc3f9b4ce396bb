"""Counts the KV cache pages that fit beside a model and its largest step."""

import gc
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gpu_worker.engine.backends.base import page_bytes
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor.cuda_graphs import MAX_GRAPH_ROWS
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.hardware.numa import fair_share_of_memory, free_memory_on
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.options import EngineOptions, StepLimits
from gpu_worker.engine.request import Request, Sampling

MIB = 2**20
# On a CPU, the KV cache takes at most this share of the free memory by default. The rest is left
# for the database, other workers and the operating system's file cache.
CACHE_SHARE_OF_FREE_MEMORY = 1 / 3
# The CUDA driver needs memory outside torch, for loaded kernels and for captured graphs.
DRIVER_RESERVE = 768 * MIB
# This is for the graphs' static buffers, and for attention's partial results.
GRAPH_RESERVE = 256 * MIB


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's memory in bytes. `reserved` is what torch already holds in this process."""

    total: int
    free: int
    reserved: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        gc.collect()  # A runner refers to itself, so only this frees one that was profiled.
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return cls(total, free, torch.cuda.memory_reserved(device))

    def available(self, fraction: float) -> int:
        """Return how many more bytes this process may take.

        The process is limited to `fraction` of the GPU, and to what other programs have left free.
        """
        return max(0, min(int(self.total * fraction) - self.reserved, self.free - DRIVER_RESERVE))


def count_pages(
    model: Decoder, limits: StepLimits, options: EngineOptions, draft: Decoder | None = None
) -> int:
    """Return how many pages the KV cache should have. Every rank must call this.

    A draft model's cache holds the same number of tokens, and comes out of the same memory.
    """
    backend, shard = model.backend, model.shard
    if backend.device.type == "cpu":
        available = free_memory_on(options.device) // shard.ranks
        default = int(fair_share_of_memory(options.device) * CACHE_SHARE_OF_FREE_MEMORY)
        default //= shard.ranks
        advice = "raise --kv-cache-mb"
    else:
        # A draft model has its own counts for the penalties, of 4 bytes each.
        counts = 4 * limits.sampled_rows * draft.spec.vocab_size if draft else 0
        available = default = max(0, _profile_gpu_memory(model, limits, options) - counts)
        advice = "raise --kv-cache-mb or --gpu-memory-fraction, or lower --max-batch-tokens"
    layout = CacheLayout.of(model.spec, model.max_context)
    groups, size = len(layout.windows), page_bytes(backend, shard.local_spec(model.spec), layout)
    if draft:
        own = CacheLayout.of(draft.spec, draft.max_context)
        whole = len(own.windows) * page_bytes(draft.backend, draft.spec, own)
        size += whole * backend.page_size // (draft.backend.page_size * groups)
    if not options.kv_cache_mb:
        most_useful = groups * limits.sequences * (model.max_context // backend.page_size + 2)
        num_pages = min(default // size, most_useful)
    elif options.kv_cache_mb * MIB <= available:
        num_pages = options.kv_cache_mb * MIB // size
    else:
        raise SetupError(
            f"--kv-cache-mb needs {options.kv_cache_mb:,} MiB, and {available // MIB:,} MiB is "
            "free for it; lower it"
        )
    if num_pages < groups:
        raise SetupError(
            f"The KV cache is smaller than one page ({groups * size / MIB:.1f} MiB); {advice}"
        )
    return shard.minimum(num_pages, backend.device)


@torch.inference_mode()
def run_largest_step(model: Decoder, limits: StepLimits) -> None:
    """Run a dummy step as large as the limits allow, so that its peak memory can be measured.

    The sequences all write to one KV cache page, so that the cache adds almost nothing to the peak.
    """
    count = limits.sampled_rows
    length = min(-(-limits.tokens // count), model.max_context)
    runner, lengths = ModelRunner(model, 1, limits), [length] * count
    tables = np.zeros((count, len(runner.layout.windows), -(-length // model.backend.page_size)))
    last_rows = np.cumsum(lengths) - 1
    logits = runner.forward(StepInput.of([0] * sum(lengths), lengths, lengths, tables, last_rows))
    if model.shard.rank == 0:
        request = Request("", [0], 1, Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1))
        runner.sampler.sample(logits, [Sequence(request, 0, 2, [0]) for _ in range(count)])
        # Requests for logprobs need the logits as they were, and their softmax.
        logits.clone().log_softmax(-1)


def _profile_gpu_memory(model: Decoder, limits: StepLimits, options: EngineOptions) -> int:
    """Return the GPU bytes left for the KV cache after the largest step and the CUDA graphs."""
    device = model.backend.device

    def peak_bytes(limits: StepLimits) -> int:
        before = GpuMemory.of(device).reserved
        torch.cuda.reset_peak_memory_stats(device)
        run_largest_step(model, limits)
        return torch.cuda.max_memory_reserved(device) - before

    needed = peak_bytes(limits)
    if options.cuda_graphs:
        # The graphs have activations of their own, but no logits.
        needed += peak_bytes(StepLimits(1, min(limits.tokens, MAX_GRAPH_ROWS))) + GRAPH_RESERVE
    return GpuMemory.of(device).available(options.gpu_memory_fraction) - needed
