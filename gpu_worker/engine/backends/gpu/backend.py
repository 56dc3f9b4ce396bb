"""The Triton backend. Dense matmuls use cuBLAS through torch, and all else is Triton kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import (
    DeltaInput,
    DeltaStates,
    KVCache,
    Matrix,
    Norm,
    Projection,
    Stack,
)
from gpu_worker.engine.backends.gpu import sampling
from gpu_worker.engine.backends.gpu.attention import TiledCache
from gpu_worker.engine.backends.gpu.delta import apply_delta_rule
from gpu_worker.engine.backends.gpu.experts import FusedExperts, sort_by_expert
from gpu_worker.engine.backends.gpu.fused import add_and_normalize, apply_gates, normalize_groups
from gpu_worker.engine.backends.gpu.matmul import MatrixStack
from gpu_worker.engine.backends.gpu.paged_cache import PagedCache
from gpu_worker.engine.backends.quantization import Weight
from gpu_worker.engine.backends.reference import DenseMatrix, TorchBackend, convolve
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ExpertsSpec, Heads
from gpu_worker.engine.hardware.devices import Card
from gpu_worker.engine.hardware.transfer import upload


class TritonBackend(TorchBackend):
    """Triton kernels for a GPU. On a CPU they run in Triton's slow interpreter, for tests."""

    name = "triton"
    page_size = 16
    is_asynchronous = True
    sample = staticmethod(sampling.sample)
    penalize = staticmethod(sampling.penalize)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, kv_dtype)
        self.card = Card.of(device)

    def describe(self) -> str:
        return f"device {self.device} ({self.card.name}), backend {self.name}"

    def matrix(self, weight: Weight) -> Matrix:
        if isinstance(weight, Tensor):
            return DenseMatrix(self._to_device(weight))
        return TritonMatrix(self._stack([weight]), self.dtype)

    def gated(self, gate_up: Weight, activation: Activation = "silu") -> Projection:
        matmul = self.matrix(gate_up)
        return lambda x: apply_gates(matmul(x), activation)

    def experts(
        self,
        spec: ExpertsSpec,
        activation: Activation,
        router: Weight,
        gate_ups: Sequence[Weight],
        downs: Sequence[Weight],
    ) -> Projection:
        stacks = self._stack(gate_ups), self._stack(downs)
        return FusedExperts(spec, activation, self.matrix(router), *stacks)

    def stack(self, weights: Sequence[Weight]) -> Stack:
        stack, count = self._stack(weights), len(weights)
        return lambda x, chosen: stack(x, sort_by_expert(chosen.flatten().int(), count))

    def gated_delta(
        self, rows: DeltaInput, taps: Tensor, states: DeltaStates, step: StepInput
    ) -> Tensor:
        mixed = convolve(rows.mixed, taps, states.histories, step)
        starts, slots = (upload(a, self.device) for a in (step.query_starts, step.state_slots))
        return apply_delta_rule(mixed, rows.decays, rows.rates, states.matrices, starts, slots)

    def norm(self, weight: Tensor, epsilon: float) -> Norm:
        return partial(add_and_normalize, self._to_device_float32(weight), epsilon)

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        return partial(normalize_groups, self._to_device_float32(weight).contiguous(), epsilon)

    def allocate_cache(self, spec: Heads, layout: CacheLayout, num_pages: int) -> KVCache:
        page = (self.page_size, spec.num_kv_heads, spec.head_dim)
        shape = (layout.layers_per_page, 2, num_pages, *page)
        # The cache is zeroed because flash-attn may read the unused end of a page.
        pages = torch.zeros(shape, dtype=self.kv_dtype, device=self.device)
        return self._wrap_pages(pages, spec, layout)

    def _wrap_pages(self, pages: Tensor, spec: Heads, layout: CacheLayout) -> PagedCache:
        return TiledCache(pages, spec, layout, self.dtype, self.card)

    def _stack(self, weights: Sequence[Weight]) -> MatrixStack:
        return MatrixStack.of(weights, self.device, self.dtype, self.card)


@dataclass(frozen=True)
class TritonMatrix:
    stack: MatrixStack
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self.stack(x)

    def rows(self, indices: Tensor) -> Tensor:
        return self.stack.rows(indices).to(self.dtype)
