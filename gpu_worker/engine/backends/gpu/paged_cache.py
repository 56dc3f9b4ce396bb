"""The paged KV cache of the Triton and flash backends. Each adds its own attention kernel.

A step is planned on the host, as named arrays that reach the device in one copy. Kernels read all
that varies from those arrays, so the same code serves a CUDA graph and a step that is launched.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.backends.base import PLAIN, Attend, GraphShape, Scoring
from gpu_worker.engine.backends.gpu.attention_plan import Ints
from gpu_worker.engine.backends.gpu.fused import rotate_and_cache
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import Heads
from gpu_worker.engine.hardware.transfer import ArrayBuffer


class LayerPages(NamedTuple):
    keys: Tensor  # The shape is [page, offset, kv_head, head_dim], as is that of the values.
    values: Tensor
    # An int8 cache has a scale for each token's key, and its value, in each head.
    key_scales: Tensor | None
    value_scales: Tensor | None
    group: int
    window: int
    scoring: Scoring = PLAIN


# An attention kernel takes queries [rows, heads, head_dim], the layer's `qkv` with rotated keys,
# and the layer's pages. It returns a tensor with the shape of the queries, which it may overwrite.
AttentionKernel = Callable[[Tensor, Tensor, LayerPages], Tensor]


class PagedCache(ABC):
    def __init__(self, pages: Tensor, spec: Heads, layout: CacheLayout) -> None:
        """Wrap `pages`, whose shape is [layer, keys or values, page, offset, kv_head, head_dim]."""
        self.spec, self.page_size, self.num_groups = spec, pages.shape[3], len(layout.windows)
        self._device = pages.device
        is_int8 = pages.dtype == torch.int8
        scales = pages.new_zeros(pages.shape[:-1], dtype=torch.float32) if is_int8 else None
        self._layers = [
            LayerPages(
                pages[index, 0],
                pages[index, 1],
                None if scales is None else scales[index, 0],
                None if scales is None else scales[index, 1],
                group,
                layout.windows[group],
            )
            for group, index in layout.places
        ]

    def attention(self, step: StepInput) -> Attend:
        return self._attend(ArrayBuffer.holding(self.plan(step, None), self._device).tensors, step)

    def static_attention(self, arrays: Mapping[str, Tensor], shape: GraphShape) -> Attend:
        return self._attend(arrays, shape)

    def plan_sizes(self, shape: GraphShape) -> dict[str, int]:
        sizes = {"sizes": 2, "row_tables": shape.rows, "positions": shape.rows}
        return sizes | self._kernel_sizes(shape)

    def plan(self, step: StepInput, shape: GraphShape | None) -> dict[str, Ints]:
        sequences, positions = step.locate_rows()
        rows: dict[str, Ints] = {
            "sizes": np.array([len(positions), step.page_tables.shape[1]]),
            "row_tables": step.table_starts[sequences],
            "positions": positions,
        }
        if step.lookahead is not None:
            rows["last_visible"] = positions + step.lookahead
        return rows | self._plan_kernel(step, shape) | {"page_tables": step.page_tables}

    def _attend(self, arrays: Mapping[str, Tensor], step: StepInput | GraphShape) -> Attend:
        kernel = self._kernel(arrays, step)

        def attend(
            layer: int, qkv: Tensor, rotary: Tensor | None, scoring: Scoring = PLAIN
        ) -> Tensor:
            pages = self._layers[layer]._replace(scoring=scoring)
            queries = rotate_and_cache(qkv, rotary, arrays, *pages[:5])
            return kernel(queries, qkv, pages).flatten(1)

        return attend

    @abstractmethod
    def _kernel_sizes(self, shape: GraphShape) -> dict[str, int]:
        """Return the sizes of the kernel's own arrays, and last that of the page tables."""

    @abstractmethod
    def _plan_kernel(self, step: StepInput, shape: GraphShape | None) -> dict[str, Ints]: ...

    @abstractmethod
    def _kernel(
        self, arrays: Mapping[str, Tensor], step: StepInput | GraphShape
    ) -> AttentionKernel: ...
