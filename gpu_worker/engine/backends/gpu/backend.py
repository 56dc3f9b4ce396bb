"""The Triton backend. Its matmuls use cuBLAS through torch, except with int8 weights."""

from functools import partial

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import KVCache, Matrix, Norm, Projection
from gpu_worker.engine.backends.gpu.attention import TiledAttention
from gpu_worker.engine.backends.gpu.fused import add_and_normalize, apply_gates, normalize_groups
from gpu_worker.engine.backends.gpu.int8 import FusedInt8Matrix
from gpu_worker.engine.backends.gpu.paged_cache import AttentionKernel, PagedCache, RowMapping
from gpu_worker.engine.backends.reference import DenseMatrix, TorchBackend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ModelSpec


class TritonBackend(TorchBackend):
    """Triton kernels for a GPU. On a CPU they run in Triton's slow interpreter, for tests."""

    name = "triton"
    page_size = 64  # This is also how many tokens the attention kernel loads at a time.
    is_asynchronous = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, weight_dtype)
        self.multiprocessors, self._hardware = 1, "interpreted"
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            self.multiprocessors = card.multi_processor_count
            self._hardware = f"{card.name}, sm_{card.major}{card.minor}"

    def describe(self) -> str:
        return f"device {self.device} ({self._hardware}), backend {self.name}"

    def matrix(self, weight: Tensor) -> Matrix:
        if self.weight_dtype == torch.int8:
            return FusedInt8Matrix.of(weight, self.device, self.dtype)
        return DenseMatrix(self._to_device(weight))

    def gated(self, gate: Tensor, up: Tensor, activation: Activation = "silu") -> Projection:
        gate_up = self.matrix(torch.cat([gate, up]))
        return lambda x: apply_gates(gate_up(x), activation)

    def norm(self, weight: Tensor, epsilon: float) -> Norm:
        return partial(add_and_normalize, self._to_device_float32(weight), epsilon)

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        return partial(normalize_groups, self._to_device_float32(weight).contiguous(), epsilon)

    def allocate_cache(self, spec: ModelSpec, num_pages: int) -> KVCache:
        shape = (spec.num_layers, 2, num_pages, self.page_size, spec.num_kv_heads, spec.head_dim)
        # The cache is zeroed because flash-attn may read the unused end of a page.
        pages = torch.zeros(shape, dtype=self.dtype, device=self.device)
        return PagedCache(pages, partial(self._plan_attention, spec))

    def _plan_attention(
        self, spec: ModelSpec, step_input: StepInput, rows: RowMapping
    ) -> AttentionKernel:
        return TiledAttention(spec, self.multiprocessors, step_input, rows)
