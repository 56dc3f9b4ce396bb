"""Simulates how many sequences a card holds at once, with the real scheduler and no model."""

from dataclasses import dataclass, replace
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.gpu.plan import GEMMA_27B, LLAMA_8B
from gpu_worker.engine.backends.base import page_bytes
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.executor.cuda_graphs import MAX_GRAPH_ROWS
from gpu_worker.engine.executor.memory_profile import GRAPH_RESERVE
from gpu_worker.engine.fit import limits_for_gpu, weight_bytes
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request

MIB = 2**20
# These are the sizes that an RTX 4090 and an H100 report.
CARD_24_GB, CARD_80_GB = 24_564 * MIB, 81_559 * MIB
PAGE_SIZE = 16


@dataclass(frozen=True)
class Occupancy:
    cache_bytes: int
    sequences: float  # This is the mean number that a step decodes or prefills.
    recomputed: float  # This is the share of the computed tokens that preemptions wasted.


def cache_bytes(spec: ModelSpec, card: int) -> int:
    """Estimate what the start-up profile would leave for the KV cache, with the default options."""
    limits = limits_for_gpu(spec, EngineOptions(), card)
    # A row's peak is its MLP's three results and a few of the residual's width, in 16 bits.
    rows = limits.tokens + min(limits.tokens, MAX_GRAPH_ROWS)
    activations = rows * 2 * (3 * spec.intermediate_size + 4 * spec.hidden_size)
    # Sampling holds the logits, the penalties' counts and two arrays for logprobs, in 32 bits.
    sampling = limits.sequences * spec.vocab_size * 16
    usable = int(card * EngineOptions.gpu_memory_fraction)
    return usable - weight_bytes(spec, "none", 2) - activations - sampling - GRAPH_RESERVE


def simulate(
    spec: ModelSpec,
    card: int,
    prompt: int,
    answer: int,
    kv_dtype: torch.dtype = torch.bfloat16,
    waves: int = 30,
) -> Occupancy:
    """Drain a backlog of jobs that share no prefix, and measure it after its first few waves."""
    layout, size = CacheLayout.of(spec, spec.max_context), cache_bytes(spec, card)
    backend: Any = SimpleNamespace(kv_dtype=kv_dtype, page_size=PAGE_SIZE)
    pool = BlockPool(size // page_bytes(backend, spec, layout), PAGE_SIZE)
    limits = limits_for_gpu(spec, EngineOptions(), card)
    scheduler = Scheduler(PageAllocator(pool, layout.windows), limits, spec.max_context)
    numbers, sizes, computed, ended = count(), [], 0, 0
    for step in range(waves * answer):
        while len(scheduler.waiting) < 64:
            number = next(numbers)
            scheduler.add(Request(str(number), [number] * prompt, answer, priority=2))
        chunks = scheduler.schedule()
        outputs = scheduler.update(chunks, [0] * sum(chunk.samples for chunk in chunks))
        computed += sum(chunk.size for chunk in chunks)
        ended += sum(output.finish_reason is not None for output in outputs)
        if step >= 5 * answer:
            sizes.append(len(chunks))
    useful = ended * (prompt + answer - 1) + sum(s.num_computed_tokens for s in scheduler.running)
    return Occupancy(size, sum(sizes) / len(sizes), 1 - useful / computed)


def describe_capacities() -> list[str]:
    cases = {
        "8B on 24 GB, 150 + 60 tokens": simulate(LLAMA_8B, CARD_24_GB, 150, 60),
        "... with --kv-dtype int8": simulate(LLAMA_8B, CARD_24_GB, 150, 60, torch.int8),
        "Gemma-3-27B on 80 GB, 3,896 + 200 tokens": simulate(GEMMA_27B, CARD_80_GB, 3896, 200),
        "... if no page were freed": simulate(
            replace(GEMMA_27B, windows={}), CARD_80_GB, 3896, 200
        ),
    }
    return [
        f"{name}: {each.sequences:.1f} sequences in {each.cache_bytes // MIB:,} MiB, "
        f"{each.recomputed:.1%} of tokens recomputed"
        for name, each in cases.items()
    ]
