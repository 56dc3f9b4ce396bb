"""Decode steps as CUDA graphs: one launch in place of hundreds.

A graph replays fixed shapes at fixed addresses. So a step is copied into static buffers, and padded
to the next recorded size with rows that write to a spare page. Off a GPU the same buffers and
padding are used with nothing recorded, which is how they are tested.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import KVCache
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.models.decoder import Decoder

MOST_ROWS = 512  # a larger step runs long enough to hide its launches
SHORTEST_CONTEXT = 2048


class DecodeGraphs:
    @torch.inference_mode()
    def __init__(self, model: Decoder, cache: KVCache, spare_page: int, max_rows: int) -> None:
        self._model = model
        self._cache = cache
        self._spare_page = spare_page
        self._sizes = _sizes(min(max_rows, MOST_ROWS))
        self._widths = _table_widths(model.max_context, model.backend.page_size)
        rows, device = self._sizes[-1], model.backend.device
        full = partial(torch.full, dtype=torch.int32, device=device)
        self._token_ids = full((rows,), 0)
        self._context_lengths = full((rows,), 1)
        self._page_tables = full((rows * self._widths[-1],), spare_page)
        self._counting = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._logits = torch.empty(rows, model.spec.vocab_size, device=device)
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        self._replays = {
            (size, width): self._record(partial(self._compute, self._static_batch(size, width)))
            for size in reversed(self._sizes)
            for width in reversed(self._widths)
        }

    def covers(self, batch: StepInput) -> bool:
        """True if every sequence has one row, which samples."""
        rows = len(batch.token_ids)
        return len(batch.query_lengths) == len(batch.sampled_rows) == rows <= self._sizes[-1]

    def run(self, batch: StepInput) -> Tensor:
        """The logits, which the next run overwrites."""
        rows, pages = batch.page_tables.shape
        size = self._sizes[bisect_left(self._sizes, rows)]
        width = self._widths[bisect_left(self._widths, pages)]
        static = self._static_batch(size, width)
        static.token_ids[:rows] = batch.token_ids
        static.context_lengths[:rows] = batch.context_lengths
        static.page_tables[:rows, :pages] = batch.page_tables
        if rows < size:
            static.context_lengths[rows:].fill_(1)
            static.page_tables[rows:, 0].fill_(self._spare_page)
        self._replays[size, width]()
        return self._logits[:rows]

    def _static_batch(self, size: int, width: int) -> StepInput:
        return StepInput(
            token_ids=self._token_ids[:size],
            query_starts=self._counting[: size + 1],
            context_lengths=self._context_lengths[:size],
            page_tables=self._page_tables[: size * width].view(size, width),
            sampled_rows=self._counting[:size],
            query_lengths=[1] * size,
        )

    def _compute(self, batch: StepInput) -> None:
        logits = self._model.forward(batch, self._cache.attention(batch))
        self._logits[: len(logits)] = logits

    def _record(self, compute: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            return compute
        compute()  # kernels compile at their first call, which cannot be part of a recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            compute()
        return graph.replay


def _sizes(max_rows: int) -> list[int]:
    return [size for size in (1, 2, 4, 8, *range(16, max_rows, 16)) if size < max_rows] + [max_rows]


def _table_widths(max_context: int, page_size: int) -> list[int]:
    """Several, since flash-attn divides its work by a table's width and not by what is in it."""
    contexts, context = [], SHORTEST_CONTEXT
    while context < max_context:
        contexts.append(context)
        context *= 4
    return [-(-context // page_size) for context in (*contexts, max_context)]
