"""The Triton backend with its attention kernel replaced by flash-attn 2.

flash-attn aligns its causal mask with the last key, which is right for queries that follow a cached
prefix.
"""

import torch
import torch.nn.functional as F
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.gpu.paged_cache import AttentionKernel, RowMapping
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import ModelSpec


class FlashBackend(TritonBackend):
    name = "flash"
    page_size = 256  # This is the smallest page size that flash-attn accepts.

    def _plan_attention(
        self, spec: ModelSpec, step_input: StepInput, rows: RowMapping
    ) -> AttentionKernel:
        decodes = step_input.num_decodes
        if decodes == len(step_input.query_lengths):
            return _decode(step_input, decodes)
        if decodes == 0:
            return _prefill(step_input, 0)
        # Decodes get a separate call, because flash-attn shares KV loads among grouped heads only
        # when every sequence has one query.
        decode, prefill = _decode(step_input, decodes), _prefill(step_input, decodes)
        return lambda queries, *layer: torch.cat(
            [decode(queries[:decodes], *layer), prefill(queries[decodes:], *layer)]
        )


def _window_size(window: int) -> tuple[int, int]:
    """Return how many keys a query sees before and after its own position. -1 means no limit."""
    return (window - 1, 0) if window else (-1, -1)


def _decode(step_input: StepInput, count: int) -> AttentionKernel:
    lengths, tables = step_input.context_lengths[:count], step_input.page_tables[:count]

    def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        attended: Tensor = flash_attn_with_kvcache(
            queries.unsqueeze(1),
            keys,
            values,
            cache_seqlens=lengths,
            block_table=tables,
            window_size=_window_size(window),
        )
        return attended.squeeze(1)

    return attend


def _prefill(step_input: StepInput, first: int) -> AttentionKernel:
    query_starts = step_input.query_starts[first:] - first
    key_starts = F.pad(step_input.context_lengths[first:].cumsum(0, dtype=torch.int32), (1, 0))
    tables, longest_query = step_input.page_tables[first:], max(step_input.query_lengths)

    def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        attended: Tensor = flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=query_starts,
            cu_seqlens_k=key_starts,
            max_seqlen_q=longest_query,
            max_seqlen_k=tables.shape[1] * FlashBackend.page_size,
            causal=True,
            window_size=_window_size(window),
            block_table=tables,
        )
        return attended

    return attend
