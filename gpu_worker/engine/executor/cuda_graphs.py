"""Decode steps as CUDA graphs, which replace hundreds of kernel launches with one.

A graph replays fixed shapes at fixed addresses. So a step's input is copied into static buffers,
and padded to the next captured batch size with rows that write to a dedicated padding page. Without
a GPU, the same buffers and padding are used but nothing is captured, so that they can be tested.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import KVCache
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.models.decoder import Decoder

# A step with more sequences runs long enough to hide its kernel launches, so it needs no graph.
MAX_GRAPH_BATCH_SIZE = 512
MIN_GRAPH_CONTEXT = 2048


class DecodeGraphs:
    @torch.inference_mode()
    def __init__(
        self, model: Decoder, cache: KVCache, padding_page: int, max_batch_size: int
    ) -> None:
        self._model = model
        self._cache = cache
        self._padding_page = padding_page
        self._batch_sizes = _batch_sizes(min(max_batch_size, MAX_GRAPH_BATCH_SIZE))
        self._widths = _table_widths(model.max_context, model.backend.page_size)
        rows, device = self._batch_sizes[-1], model.backend.device
        full = partial(torch.full, dtype=torch.int32, device=device)
        self._token_ids = full((rows,), 0)
        self._context_lengths = full((rows,), 1)
        self._page_tables = full((rows * self._widths[-1],), padding_page)
        self._row_numbers = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._logits = torch.empty(rows, model.spec.vocab_size, device=device)
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # Capture the largest graph first, so that the smaller graphs reuse its pooled memory.
        self._replays = {
            (size, width): self._capture(partial(self._compute, self._static_input(size, width)))
            for size in reversed(self._batch_sizes)
            for width in reversed(self._widths)
        }

    def covers(self, step_input: StepInput) -> bool:
        """Return whether a captured graph can run this step.

        Every sequence must have exactly one token in the step and need that token's logits, and the
        step must fit the largest captured batch size.
        """
        rows = len(step_input.token_ids)
        is_decode = len(step_input.query_lengths) == len(step_input.sampled_rows) == rows
        return is_decode and rows <= self._batch_sizes[-1]

    def run(self, step_input: StepInput) -> Tensor:
        """Replay the smallest graph that fits, and return logits that the next run overwrites."""
        rows, pages = step_input.page_tables.shape
        size = self._batch_sizes[bisect_left(self._batch_sizes, rows)]
        width = self._widths[bisect_left(self._widths, pages)]
        static = self._static_input(size, width)
        static.token_ids[:rows] = step_input.token_ids
        static.context_lengths[:rows] = step_input.context_lengths
        static.page_tables[:rows, :pages] = step_input.page_tables
        if rows < size:
            static.context_lengths[rows:].fill_(1)
            static.page_tables[rows:, 0].fill_(self._padding_page)
        self._replays[size, width]()
        return self._logits[:rows]

    def _static_input(self, size: int, width: int) -> StepInput:
        return StepInput(
            token_ids=self._token_ids[:size],
            query_starts=self._row_numbers[: size + 1],
            context_lengths=self._context_lengths[:size],
            page_tables=self._page_tables[: size * width].view(size, width),
            sampled_rows=self._row_numbers[:size],
            query_lengths=[1] * size,
        )

    def _compute(self, step_input: StepInput) -> None:
        logits = self._model.forward(step_input, self._cache.attention(step_input))
        self._logits[: len(logits)] = logits

    def _capture(self, compute: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            return compute
        # Kernels compile at their first call, and compilation cannot happen during capture.
        compute()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            compute()
        return graph.replay


def _batch_sizes(max_batch_size: int) -> list[int]:
    sizes = (1, 2, 4, 8, *range(16, max_batch_size, 16))
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


def _table_widths(max_context: int, page_size: int) -> list[int]:
    """Return the page table widths to capture graphs for.

    flash-attn divides its work by a table's width and not by the lengths of the sequences, so
    short sequences would run slowly in one table as wide as `max_context`.
    """
    contexts, context = [], MIN_GRAPH_CONTEXT
    while context < max_context:
        contexts.append(context)
        context *= 4
    return [-(-context // page_size) for context in (*contexts, max_context)]
