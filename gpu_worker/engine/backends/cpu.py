"""The tuned CPU path: packs weights for the kernels in `csrc/`, and calls them.

Activations are float32. `csrc/kernels.h` describes the layouts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import Kernels, Layout, instruction_sets
from gpu_worker.engine.backends.base import Attend, KVCache, Matrix, Norm, Projection
from gpu_worker.engine.backends.host_memory import lazy_zeros
from gpu_worker.engine.batch import Batch
from gpu_worker.engine.models.spec import ModelSpec

BLOCK = 16


class CpuBackend:
    device = torch.device("cpu")
    page_size = BLOCK
    is_asynchronous = False

    def __init__(self, dtype: torch.dtype, instruction_set: str | None = None) -> None:
        available = instruction_sets()
        self.dtype = dtype
        self.instruction_set = instruction_set or next(iter(available))
        self._kernels = available[self.instruction_set]

    def describe(self) -> str:
        return (
            f"device cpu ({torch.get_num_threads()} threads), backend cpu, "
            f"instruction set {self.instruction_set}"
        )

    def matrix(self, weight: Tensor) -> Matrix:
        return PackedMatrix(self._kernels, weight.to(self.dtype), gated=False)

    def gated(self, gate: Tensor, up: Tensor) -> Projection:
        alternating = torch.stack([w.unflatten(0, (-1, BLOCK)) for w in (gate, up)], dim=1)
        return PackedMatrix(self._kernels, alternating.flatten(0, 2).to(self.dtype), gated=True)

    def norm(self, weight: Tensor, epsilon: float) -> Norm:
        scales = weight.to(torch.float32, copy=True).numpy()

        def add_and_normalize(residual: Tensor, update: Tensor | None) -> Tensor:
            out = torch.empty_like(residual)
            addend = None if update is None else update.numpy()
            self._kernels.norm(residual.numpy(), addend, scales, epsilon, out.numpy())
            return out

        return add_and_normalize

    def allocate_cache(self, spec: ModelSpec, num_pages: int) -> KVCache:
        return BlockCache(self._kernels, spec, num_pages, self.dtype)


class PackedMatrix:
    def __init__(self, kernels: Kernels, weight: Tensor, *, gated: bool) -> None:
        self._kernels = kernels
        self._gated = gated
        padded = F.pad(weight, (0, 0, 0, -len(weight) % (2 * BLOCK)))
        interleave = 4 // weight.itemsize
        panels = padded.view(-1, BLOCK, weight.shape[1] // interleave, interleave).transpose(1, 2)
        self._panels = lazy_zeros(panels.shape, weight.dtype).copy_(panels)
        self._buffer = _as_numpy(self._panels.flatten(1))
        self._width = len(padded) // 2 if gated else len(padded)
        self._padding = len(padded) - len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], self._width)
        self._kernels.linear(x.numpy(), self._buffer, out.numpy(), self._gated)
        return out[:, : -self._padding].contiguous() if self._padding else out

    def rows(self, indices: Tensor) -> Tensor:
        return self._panels[indices // BLOCK, :, indices % BLOCK].flatten(1).float()


class BlockCache:
    def __init__(
        self, kernels: Kernels, spec: ModelSpec, num_pages: int, dtype: torch.dtype
    ) -> None:
        shape = (spec.num_layers, num_pages, spec.num_kv_heads, 2 * spec.head_dim * BLOCK)
        self._kernels = kernels
        self._layers = list(_as_numpy(lazy_zeros(shape, dtype)))
        self._width = spec.num_heads * spec.head_dim

    def attention(self, batch: Batch) -> Attend:
        layout = Layout(
            batch.query_starts.numpy(), batch.context_lengths.numpy(), batch.page_tables.numpy()
        )

        def attend(layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
            out = torch.empty(qkv.shape[0], self._width)
            cache = self._layers[layer]
            self._kernels.attention(qkv.numpy(), rotary.numpy(), cache, layout, out.numpy())
            return out

        return attend


def _as_numpy(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
