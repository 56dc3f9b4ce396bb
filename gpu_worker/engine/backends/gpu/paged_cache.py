"""The KV cache of both GPU backends, which differ only in how they attend over it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Attend
from gpu_worker.engine.backends.gpu.fused import rotate_and_cache
from gpu_worker.engine.backends.step_input import StepInput

# From queries [rows, heads, head_dim] and a layer's keys, values and window, to the queries' shape.
Mix = Callable[[Tensor, Tensor, Tensor, int], Tensor]


@dataclass(frozen=True, slots=True)
class Rows:
    """Where each row of a batch belongs. Worked out on the device, so a graph can replay it."""

    owners: Tensor  # its sequence
    positions: Tensor  # in that sequence
    slots: Tensor  # in the cache: page * page_size + offset

    @classmethod
    def of(cls, batch: StepInput, page_size: int) -> Self:
        ends = batch.query_starts[1:]
        rows = torch.arange(len(batch.token_ids), dtype=torch.int32, device=ends.device)
        owners = torch.searchsorted(ends, rows, right=True, out_int32=True)
        positions = rows + (batch.context_lengths - ends)[owners]
        pages = batch.page_tables[owners, positions // page_size]
        return cls(owners, positions, pages * page_size + positions % page_size)


class PagedCache:
    def __init__(self, pages: Tensor, plan: Callable[[StepInput, Rows], Mix]) -> None:
        """`pages` is [layer, keys or values, page, offset, kv_head, head_dim]."""
        self._layers = [(keys, values) for keys, values in pages]
        self._page_size = pages.shape[3]
        self._plan = plan

    def attention(self, batch: StepInput) -> Attend:
        rows = Rows.of(batch, self._page_size)
        mix = self._plan(batch, rows)

        def attend(layer: int, qkv: Tensor, rotary: Tensor, window: int = 0) -> Tensor:
            keys, values = self._layers[layer]
            queries = rotate_and_cache(qkv, rotary, rows.positions, rows.slots, keys, values)
            return mix(queries, keys, values, window).flatten(1)

        return attend
