"""The Triton backend, with flash-attn 2 for the attention itself.

Its causal mask is aligned with the last key, as queries that follow a cached prefix need.
"""

import torch
import torch.nn.functional as F
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.gpu.paged_cache import Mix, Rows
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import ModelSpec


class FlashBackend(TritonBackend):
    name = "flash"
    page_size = 256  # the smallest that it takes

    def _plan_attention(self, spec: ModelSpec, batch: StepInput, rows: Rows) -> Mix:
        decodes = batch.num_decodes
        if decodes == len(batch.query_lengths):
            return _decode(batch, decodes)
        if decodes == 0:
            return _prefill(batch, 0)
        # Apart, since only a call with one query a sequence shares loads within a group of heads.
        decode, prefill = _decode(batch, decodes), _prefill(batch, decodes)
        return lambda queries, *layer: torch.cat(
            [decode(queries[:decodes], *layer), prefill(queries[decodes:], *layer)]
        )


def _sides(window: int) -> tuple[int, int]:
    """How many keys before and after its own a query sees, where -1 is all."""
    return (window - 1, 0) if window else (-1, -1)


def _decode(batch: StepInput, count: int) -> Mix:
    lengths, tables = batch.context_lengths[:count], batch.page_tables[:count]

    def mix(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        mixed: Tensor = flash_attn_with_kvcache(
            queries.unsqueeze(1),
            keys,
            values,
            cache_seqlens=lengths,
            block_table=tables,
            window_size=_sides(window),
        )
        return mixed.squeeze(1)

    return mix


def _prefill(batch: StepInput, first: int) -> Mix:
    query_starts = batch.query_starts[first:] - first
    key_starts = F.pad(batch.context_lengths[first:].cumsum(0, dtype=torch.int32), (1, 0))
    tables, longest_query = batch.page_tables[first:], max(batch.query_lengths)

    def mix(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        mixed: Tensor = flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=query_starts,
            cu_seqlens_k=key_starts,
            max_seqlen_q=longest_query,
            max_seqlen_k=tables.shape[1] * FlashBackend.page_size,
            causal=True,
            window_size=_sides(window),
            block_table=tables,
        )
        return mixed

    return mix
