"""The two backends that use flash-attn 2 for attention.

flash-attn reads only pages of 256 tokens, which waste much of the cache on short jobs. So `auto`
keeps the Triton kernel's small pages, and gives flash-attn only fresh prefills, which read no
pages. `--backend flash` gives it all attention.

flash-attn aligns its causal mask with the last key, which is right for queries that follow a cached
prefix.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from gpu_worker.engine.backends.base import GraphShape
from gpu_worker.engine.backends.gpu.attention import TiledCache
from gpu_worker.engine.backends.gpu.attention_plan import Ints
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.gpu.paged_cache import AttentionKernel, LayerPages, PagedCache
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import Heads

MIN_GRAPH_CONTEXT = 2048
# In a shorter prefill, attention is too small a part of the step to be worth giving up a graph.
LONG_PREFILL = 2048


class FlashPrefillBackend(TritonBackend):
    name = "triton with flash-attn"

    def _wrap_pages(self, pages: Tensor, spec: Heads, layout: CacheLayout) -> PagedCache:
        return FlashPrefillCache(pages, spec, layout, self.dtype, self.card)


class FlashPrefillCache(TiledCache):
    """flash-attn's launches depend on the step, so a CUDA graph leaves it out."""

    def suits_graph(self, step: StepInput) -> bool:
        if len(step.token_ids) >= LONG_PREFILL:
            fresh = step.query_lengths[_first_fresh_prefill(step) :]
            if fresh.max(initial=0) >= LONG_PREFILL:
                return False
        return super().suits_graph(step)

    def _plan_kernel(self, step: StepInput, shape: GraphShape | None) -> dict[str, Ints]:
        if shape:
            return super()._plan_kernel(step, shape)
        first = _first_fresh_prefill(step)
        starts = step.query_starts[first:] - step.query_starts[first]
        return self._plan_tasks(step, first) | {"fresh_starts": starts}

    def _kernel(
        self, arrays: Mapping[str, Tensor], step: StepInput | GraphShape
    ) -> AttentionKernel:
        others = super()._kernel(arrays, step)
        if isinstance(step, GraphShape) or len(starts := arrays["fresh_starts"]) == 1:
            return others
        first = _first_fresh_prefill(step)
        row, longest = int(step.query_starts[first]), int(step.query_lengths[first:].max())
        kv_heads, head_dim = self.spec.num_kv_heads, self.spec.head_dim

        def attend(queries: Tensor, qkv: Tensor, pages: LayerPages) -> Tensor:
            k, v = qkv[row:].unflatten(1, (-1, head_dim))[:, -2 * kv_heads :].chunk(2, dim=1)
            queries[row:] = flash_attn_varlen_func(
                queries[row:],
                k,
                v,
                starts,
                starts,
                longest,
                longest,
                causal=True,
                window_size=_window_size(pages.window),
            )
            return others(queries, qkv, pages)

        return attend


class FlashBackend(TritonBackend):
    name = "flash"
    page_size = 256

    def _wrap_pages(self, pages: Tensor, spec: Heads, layout: CacheLayout) -> PagedCache:
        return FlashCache(pages, spec, layout)


class FlashCache(PagedCache):
    captures_prefills = False

    def table_widths(self, most: int) -> list[int]:
        """Return several widths, since flash-attn divides its work by a table's width.

        Short sequences would run slowly in one table that is wide enough for the longest.
        """
        widths, width = [], MIN_GRAPH_CONTEXT // self.page_size
        while width < most:
            widths.append(width)
            width *= 4
        return [*widths, most]

    def suits_graph(self, step: StepInput) -> bool:
        return len(step.token_ids) == len(step.context_lengths)

    def plan(self, step: StepInput, shape: GraphShape | None) -> dict[str, Ints]:
        """Pad the page tables to one length, as flash-attn needs them."""
        lengths = np.diff(step.table_starts)
        count, width = (shape.rows, shape.width) if shape else (len(lengths), step.longest_table)
        tables = np.zeros((self.num_groups, count * width), np.int32)
        starts = np.arange(len(lengths) + 1, dtype=np.int32) * width
        moves = (starts - step.table_starts)[:-1].repeat(lengths)
        tables[:, np.arange(len(moves)) + moves] = step.page_tables
        return super().plan(replace(step, page_tables=tables, table_starts=starts), shape)

    def _kernel_sizes(self, shape: GraphShape) -> dict[str, int]:
        return {"lengths": shape.rows, "page_tables": self.num_groups * shape.rows * shape.width}

    def _plan_kernel(self, step: StepInput, shape: GraphShape | None) -> dict[str, Ints]:
        lengths, decodes = step.context_lengths, step.num_decodes
        if shape:
            # Each row of padding reads one key, and its result is dropped.
            return {"lengths": np.pad(lengths, (0, shape.rows - decodes), constant_values=1)}
        return {
            "lengths": lengths[:decodes],
            "query_starts": step.query_starts[decodes:] - decodes,
            "key_starts": np.pad(lengths[decodes:].cumsum(), (1, 0)),
        }

    def _kernel(
        self, arrays: Mapping[str, Tensor], step: StepInput | GraphShape
    ) -> AttentionKernel:
        if isinstance(step, GraphShape):
            width, longest = step.width, 1
        else:
            width, longest = step.longest_table, int(step.query_lengths.max())
        tables = arrays["page_tables"].view(self.num_groups, -1, width)
        decodes = len(arrays["lengths"])

        def attend(queries: Tensor, qkv: Tensor, pages: LayerPages) -> Tensor:
            cache, own = (pages.keys, pages.values), tables[pages.group]
            window, parts = _window_size(pages.window), []
            # Decodes get a separate call, because flash-attn shares KV loads among grouped heads
            # only when every sequence has one query.
            if decodes:
                attended = flash_attn_with_kvcache(
                    queries[:decodes].unsqueeze(1),
                    *cache,
                    cache_seqlens=arrays["lengths"],
                    block_table=own[:decodes],
                    window_size=window,
                )
                parts.append(attended.squeeze(1))
            if decodes < len(queries):
                attended = flash_attn_varlen_func(
                    queries[decodes:],
                    *cache,
                    arrays["query_starts"],
                    arrays["key_starts"],
                    longest,
                    width * self.page_size,
                    causal=True,
                    window_size=window,
                    block_table=own[decodes:],
                )
                parts.append(attended)
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return attend


def _window_size(window: int) -> tuple[int, int]:
    """Return how many keys a query sees before and after its own position. -1 means no limit."""
    return (window - 1, 0) if window else (-1, -1)


def _first_fresh_prefill(step: StepInput) -> int:
    """Return the first of the step's last sequences that are prefills with nothing cached."""
    if step.lookahead is not None:
        return len(step.context_lengths)  # flash-attn's mask cannot show a row its whole image.
    lengths = step.query_lengths
    others = np.flatnonzero((lengths != step.context_lengths) | (lengths == 1))
    return int(others[-1]) + 1 if len(others) else 0
