"""Counts the KV cache pages that fit beside a model and its largest step."""

import gc
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor.cuda_graphs import MAX_GRAPH_ROWS
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.hardware.numa import fair_share_of_memory, free_memory_on
from gpu_worker.engine.models.base import Model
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
VISION_RESERVE = 2048 * MIB  # This is for the activations of a vision tower.
# A model with no attention has pages of no size, which only name the prefixes of its snapshots.
MAX_EMPTY_PAGES = 2**18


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


class CacheSize(NamedTuple):
    pages: int
    states: int = 0  # This many slots hold the recurrent states of sequences, and their snapshots.


def size_cache(
    model: Model,
    limits: StepLimits,
    options: EngineOptions,
    draft: Decoder | None = None,
    *,
    takes_images: bool = False,
) -> CacheSize:
    """Return how large the KV cache should be. Every rank must call this.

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
        if takes_images:
            default -= min(VISION_RESERVE, default // 4)
        advice = "raise --kv-cache-mb or --gpu-memory-fraction, or lower --max-batch-tokens"
    if (options.kv_cache_mb or 0) * MIB > available:
        raise SetupError(
            f"--kv-cache-mb needs {options.kv_cache_mb:,} MiB, and {available // MIB:,} MiB is "
            "free for it; lower it"
        )
    memory = (options.kv_cache_mb or 0) * MIB or default
    groups, size = len(model.layout.windows), model.page_bytes
    if draft:
        whole = len(draft.layout.windows) * draft.page_bytes
        size += whole * backend.page_size // (draft.backend.page_size * groups)
    num_states = _count_states(model, limits, memory, advice)
    most_useful = groups * limits.sequences * (model.max_context // backend.page_size + 2)
    num_pages = (memory - num_states * model.state_bytes) // size if size else MAX_EMPTY_PAGES
    if not (options.kv_cache_mb and size):
        num_pages = min(num_pages, most_useful)
    if num_pages < groups:
        raise SetupError(
            f"The KV cache is smaller than one page ({groups * size / MIB:.1f} MiB); {advice}"
        )
    return CacheSize(shard.minimum(num_pages, backend.device), num_states)


def _count_states(model: Model, limits: StepLimits, memory: int, advice: str) -> int:
    """Give each sequence of a step a state and half a snapshot, in at most half of the memory."""
    if not model.state_bytes:
        return 0
    if not (fitting := memory // (2 if model.page_bytes else 1) // model.state_bytes):
        size = f"{model.state_bytes / MIB:.1f} MiB"
        raise SetupError(f"The KV cache is too small for a recurrent state ({size}); {advice}")
    return min(fitting, limits.sequences * 3 // 2 + 1)


@torch.inference_mode()
def run_largest_step(model: Model, limits: StepLimits) -> None:
    """Run a dummy step as large as the limits allow, so that its peak memory can be measured.

    The sequences all write to one page and one state, so the cache adds little to the peak.
    """
    count = limits.sampled_rows
    length = min(-(-limits.tokens // count), model.max_context)
    runner, lengths = ModelRunner(model, 1, limits, num_states=1), [length] * count
    tables = np.zeros((count, len(runner.layout.windows), -(-length // model.backend.page_size)))
    last_rows = np.cumsum(lengths) - 1
    step = StepInput.of([0] * sum(lengths), lengths, lengths, tables, last_rows)
    logits = runner.forward(replace(step, state_slots=np.zeros(count, np.int32)))
    if model.shard.rank == 0:
        request = Request("", [0], 1, Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1))
        runner.sampler.sample(logits, [Sequence(request, 0, 2, [0]) for _ in range(count)])
        # Requests for logprobs need the logits as they were, and their softmax.
        logits.clone().log_softmax(-1)


def _profile_gpu_memory(model: Model, limits: StepLimits, options: EngineOptions) -> int:
    """Return the GPU bytes left for the KV cache after the largest step and the CUDA graphs."""
    device = model.backend.device

    def peak_bytes(limits: StepLimits) -> int:
        before = GpuMemory.of(device).reserved
        torch.cuda.reset_peak_memory_stats(device)
        run_largest_step(model, limits)
        return torch.cuda.max_memory_reserved(device) - before

    needed = peak_bytes(limits)
    if options.cuda_graphs and isinstance(model, Decoder):
        # The graphs have activations of their own, but no logits.
        needed += peak_bytes(StepLimits(1, min(limits.tokens, MAX_GRAPH_ROWS))) + GRAPH_RESERVE
    return GpuMemory.of(device).available(options.gpu_memory_fraction) - needed
