"""The paged KV cache of the Triton and flash backends. Each supplies its own attention kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Attend
from gpu_worker.engine.backends.gpu.fused import rotate_and_cache
from gpu_worker.engine.backends.step_input import StepInput

# An attention kernel takes queries [rows, heads, head_dim] and one layer's keys, values and window.
# It returns a tensor with the shape of the queries.
AttentionKernel = Callable[[Tensor, Tensor, Tensor, int], Tensor]


@dataclass(frozen=True, slots=True)
class RowMapping:
    """The sequence, position and KV cache slot of each row (token) of a step.

    These are computed on the device, so that a CUDA graph can replay the computation.
    """

    sequence_ids: Tensor
    positions: Tensor
    slots: Tensor  # A slot is page * page_size + offset.

    @classmethod
    def of(cls, step_input: StepInput, page_size: int) -> Self:
        ends = step_input.query_starts[1:]
        rows = torch.arange(len(step_input.token_ids), dtype=torch.int32, device=ends.device)
        sequence_ids = torch.searchsorted(ends, rows, right=True, out_int32=True)
        positions = rows + (step_input.context_lengths - ends)[sequence_ids]
        pages = step_input.page_tables[sequence_ids, positions // page_size]
        return cls(sequence_ids, positions, pages * page_size + positions % page_size)


class PagedCache:
    def __init__(
        self, pages: Tensor, plan: Callable[[StepInput, RowMapping], AttentionKernel]
    ) -> None:
        """Wrap `pages`, whose shape is [layer, keys or values, page, offset, kv_head, head_dim]."""
        self._layers = [(keys, values) for keys, values in pages]
        self._page_size = pages.shape[3]
        self._plan = plan

    def attention(self, step_input: StepInput) -> Attend:
        rows = RowMapping.of(step_input, self._page_size)
        kernel = self._plan(step_input, rows)

        def attend(layer: int, qkv: Tensor, rotary: Tensor, window: int = 0) -> Tensor:
            keys, values = self._layers[layer]
            queries = rotate_and_cache(qkv, rotary, rows.positions, rows.slots, keys, values)
            return kernel(queries, keys, values, window).flatten(1)

        return attend
