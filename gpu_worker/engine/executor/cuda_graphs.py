"""Steps as CUDA graphs, which replace hundreds of kernel launches with one.

A graph replays fixed shapes at fixed addresses. So a step's arrays are copied into one static
buffer, and padded with zeros to the next captured number of rows. The kernels read from that buffer
how much of it is real, so one graph serves any mix of prefills and decodes. The output head runs
outside the graph, on just the rows that need logits.

Without a GPU, the same buffers and padding are used but nothing is captured, so they can be tested.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import CapturableCache, GraphShape
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.hardware.transfer import ArrayBuffer
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.options import StepLimits

# A step with more tokens runs long enough to hide its kernel launches, so it needs no graph.
MAX_GRAPH_ROWS = 8192
# A matmul works in tiles of up to 128 rows, so padding to these sizes costs little.
ROW_COUNTS = (
    *(1, 2, 4, 8),
    *(*range(16, 256, 16), *range(256, 1024, 64)),
    *(*range(1024, 4096, 128), *range(4096, MAX_GRAPH_ROWS, 256)),
)


class StepGraphs:
    @torch.inference_mode()
    def __init__(
        self, model: Decoder, cache: CapturableCache, limits: StepLimits, max_rows: int
    ) -> None:
        self._model = model
        self._cache = cache
        backend = model.backend
        max_rows = min(max_rows, limits.tokens)
        if not cache.captures_prefills:
            max_rows = min(max_rows, limits.sequences)
        shapes = [
            GraphShape(rows, min(rows, limits.sampled_rows), width)
            for rows in (*(rows for rows in ROW_COUNTS if rows < max_rows), max_rows)
            for width in cache.table_widths(-(-model.max_context // backend.page_size))
        ]
        zeros = partial(torch.zeros, device=backend.device)
        self._token_ids = zeros(max_rows, dtype=torch.int32)
        self._hidden = zeros(shapes[-1].sequences, model.spec.hidden_size, dtype=backend.dtype)
        sizes = {s: {"sampled_rows": s.sequences} | cache.plan_sizes(s) for s in shapes}
        memory = zeros(max(map(ArrayBuffer.total_size, sizes.values())), dtype=torch.int32)
        self._buffers = {shape: ArrayBuffer(sizes[shape], memory) for shape in shapes}
        self._pool = torch.cuda.graph_pool_handle() if backend.device.type == "cuda" else None
        # Capture the largest graph first, so that the smaller graphs reuse its pooled memory.
        self._replays = {s: self._capture(partial(self._compute, s)) for s in reversed(shapes)}

    def run(self, token_ids: Tensor, step: StepInput) -> Tensor | None:
        """Replay the smallest graph that fits and return the logits, or None if none does."""
        if step.images or not self._cache.suits_graph(step):
            return None
        rows, sampled, width = len(step.token_ids), len(step.sampled_rows), step.longest_table
        for shape in self._buffers:
            if shape.rows >= rows and shape.width >= width and shape.sequences >= sampled:
                self._token_ids[:rows] = token_ids
                plan = self._cache.plan(step, shape)
                self._buffers[shape].fill({"sampled_rows": step.sampled_rows} | plan)
                self._replays[shape]()
                return self._model.head(self._hidden[:sampled])
        return None

    def _compute(self, shape: GraphShape) -> None:
        arrays = self._buffers[shape].tensors
        attend = self._cache.static_attention(arrays, shape)
        self._hidden[: shape.sequences] = self._model.hidden_states(
            self._token_ids[: shape.rows], arrays["sampled_rows"], attend
        )

    def _capture(self, compute: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            return compute
        # Kernels compile at their first call, and compilation cannot happen during capture. The
        # buffer holds zeros, which describe a step with no rows, so the cache is left alone.
        compute()
        graph = torch.cuda.CUDAGraph()
        # NCCL's own threads go on calling CUDA, which a global capture would forbid.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            compute()
        return graph.replay
