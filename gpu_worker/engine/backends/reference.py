"""The reference backend, in plain torch for readability. Other backends are tested against it."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.base import Attend, Forward, KVCache, Matrix, Norm, Projection
from gpu_worker.engine.backends.host_memory import lazy_zeros
from gpu_worker.engine.backends.quantization import to_int8
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.sampling import sampler

ACTIVATIONS: dict[str, Projection] = {"silu": F.silu, "gelu": partial(F.gelu, approximate="tanh")}


class TorchBackend:
    """The plain torch operations that the reference backend and the GPU backends share."""

    sample = staticmethod(sampler.sample_with_draws)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.weight_dtype = weight_dtype or dtype

    def matrix(self, weight: Tensor) -> Matrix:
        raise NotImplementedError

    def biased(self, weight: Tensor, bias: Tensor) -> Projection:
        matmul, device_bias = self.matrix(weight), self._to_device(bias)
        return lambda x: matmul(x).add_(device_bias)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def record(self, forward: Forward) -> Forward:
        return forward

    def _to_device(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)

    def _to_device_float32(self, weight: Tensor) -> Tensor:
        """Copy a norm's weight to the device in float32.

        The weight may have a constant folded in, such as Gemma's +1, and 16 bits would round it.
        """
        return weight.to(self.device, torch.float32, copy=True)


class ReferenceBackend(TorchBackend):
    page_size = 16
    is_asynchronous = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, weight_dtype)
        # Turn off cuDNN's attention. It builds a new plan for each context length, and the lengths
        # change at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def describe(self) -> str:
        description = f"device {self.device}, backend reference"
        if self.device.type == "cpu":
            description += f", instruction set {torch.backends.cpu.get_cpu_capability().lower()}"
        return description

    def matrix(self, weight: Tensor) -> Matrix:
        if self.weight_dtype == torch.int8:
            return Int8Matrix.of(weight, self.device, self.dtype)
        return DenseMatrix(self._to_device(weight))

    def gated(self, gate: Tensor, up: Tensor, activation: Activation = "silu") -> Projection:
        gate_matmul, up_matmul = self.matrix(gate), self.matrix(up)
        return lambda x: ACTIVATIONS[activation](gate_matmul(x)) * up_matmul(x)

    def norm(self, weight: Tensor, epsilon: float) -> Norm:
        return partial(_add_and_normalize, self._to_device_float32(weight), epsilon)

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        return partial(_normalize_groups, self._to_device_float32(weight), epsilon)

    def allocate_cache(self, spec: ModelSpec, num_pages: int) -> KVCache:
        shape = (spec.num_layers, 2, num_pages * self.page_size, spec.num_kv_heads, spec.head_dim)
        if self.device.type == "cpu":
            return SlotCache(lazy_zeros(shape, self.dtype), self.page_size)
        return SlotCache(torch.zeros(shape, dtype=self.dtype, device=self.device), self.page_size)


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight[indices]


@dataclass(frozen=True)
class Int8Matrix:
    values: Tensor
    scales: Tensor
    dtype: torch.dtype  # This is the dtype of the activations.

    @classmethod
    def of(cls, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Self:
        values, scales = to_int8(weight)
        return cls(values.to(device), scales.to(device), dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.rows(slice(None)))

    def rows(self, indices: Tensor | slice) -> Tensor:
        return (self.values[indices] * self.scales[indices].unsqueeze(1)).to(self.dtype)


def _add_and_normalize(
    weight: Tensor, epsilon: float, residual: Tensor, update: Tensor | None
) -> Tensor:
    if update is not None:
        residual += update
    return F.rms_norm(residual.float(), weight.shape, weight, epsilon).to(residual.dtype)


def _normalize_groups(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    groups, rest = x.tensor_split([weight.numel()], 1)
    groups = F.rms_norm(groups.float().unflatten(1, weight.shape), weight.shape[1:], eps=epsilon)
    return torch.cat([(groups * weight).flatten(1).to(x.dtype), rest], 1)


@dataclass(frozen=True)
class SlotCache:
    # The shape is [layer, keys or values, page * page_size + offset, kv_head, head_dim].
    slots: Tensor
    page_size: int

    def attention(self, step_input: StepInput) -> Attend:
        contexts, positions = [], []
        row_ranges = list(pairwise(step_input.query_starts.tolist()))
        for (start, end), length, pages in zip(
            row_ranges, step_input.context_lengths.tolist(), step_input.page_tables, strict=True
        ):
            seen = torch.arange(length, device=pages.device)
            contexts.append(pages[seen // self.page_size] * self.page_size + seen % self.page_size)
            positions.append(seen[length - (end - start) :])
        new_slots = torch.cat([slots[new] for slots, new in zip(contexts, positions, strict=True)])

        def attend(layer: int, qkv: Tensor, rotary: Tensor, window: int = 0) -> Tensor:
            keys, values = self.slots[layer]
            _, kv_heads, head_dim = keys.shape
            q, k, v = qkv.unflatten(-1, (-1, head_dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
            angles = rotary[torch.cat(positions)]
            q, keys[new_slots], values[new_slots] = _rotate(q, angles), _rotate(k, angles), v
            attended = [
                _attend(q[start:end], keys[slots], values[slots], new, window)
                for (start, end), slots, new in zip(row_ranges, contexts, positions, strict=True)
            ]
            return torch.cat(attended).flatten(1)

        return attend


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.unsqueeze(1).chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, window: int
) -> Tensor:
    # torch's `is_causal` aligns the first query with the first key, but these queries may follow a
    # cached prefix. So the mask is built explicitly.
    distances = positions.unsqueeze(1) - torch.arange(len(keys), device=keys.device)
    visible = (distances >= 0) & (distances < (window or len(keys)))
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)
