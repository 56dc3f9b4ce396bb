"""The reference backend, in plain torch for readability. Other backends are tested against it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.base import (
    PLAIN,
    Attend,
    DeltaInput,
    DeltaStates,
    Forward,
    KVCache,
    Matrix,
    Norm,
    Projection,
    Scoring,
    Stack,
)
from gpu_worker.engine.backends.host_memory import zeros_on
from gpu_worker.engine.backends.quantization import PackedWeight, QuantizedWeight, Weight
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ExpertsSpec, Heads
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.sampling import torch_kernels

ACTIVATIONS: dict[str, Projection] = {"silu": F.silu, "gelu": partial(F.gelu, approximate="tanh")}


class TorchBackend:
    """The plain torch operations that the reference backend and the GPU backends share."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = self.activation_dtype = self.weight_dtype = dtype
        self.kv_dtype = kv_dtype or dtype

    def matrix(self, weight: Weight) -> Matrix:
        raise NotImplementedError

    def biased(
        self, weight: Weight, bias: Tensor, activation: Activation | None = None
    ) -> Projection:
        matmul, device_bias = self.matrix(weight), self._to_device(bias)
        if activation:
            return lambda x: ACTIVATIONS[activation](matmul(x).add_(device_bias))
        return lambda x: matmul(x).add_(device_bias)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def attend_unmasked(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, scale=scale)

    def between_light_operations(self, rows: int, width: int) -> AbstractContextManager[object]:
        return nullcontext()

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
    sample = staticmethod(torch_kernels.sample)
    penalize = staticmethod(torch_kernels.penalize)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, kv_dtype)
        # Turn off cuDNN's attention. It builds a new plan for each context length, and the lengths
        # change at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def describe(self) -> str:
        description = f"device {self.device}, backend reference"
        if self.device.type == "cpu":
            description += f", instruction set {torch.backends.cpu.get_cpu_capability().lower()}"
        return description

    def matrix(self, weight: Weight) -> Matrix:
        if isinstance(weight, Tensor):
            return DenseMatrix(self._to_device(weight))
        return DequantizingMatrix.of(weight, self.device, self.dtype)

    def gated(self, gate_up: Weight, activation: Activation = "silu") -> Projection:
        matmul = self.matrix(gate_up)

        def apply_gate(x: Tensor) -> Tensor:
            gate, up = matmul(x).chunk(2, dim=1)
            return ACTIVATIONS[activation](gate) * up

        return apply_gate

    def experts(
        self,
        spec: ExpertsSpec,
        activation: Activation,
        router: Weight,
        gate_ups: Sequence[Weight],
        downs: Sequence[Weight],
    ) -> Projection:
        gated = [self.gated(gate_up, activation) for gate_up in gate_ups]
        mlps = list(zip(gated, map(self.matrix, downs), strict=True))
        return partial(_mix_experts, spec, self.matrix(router), mlps)

    def stack(self, weights: Sequence[Weight]) -> Stack:
        return partial(_multiply_chosen, list(map(self.matrix, weights)), len(weights[0]))

    def gated_delta(
        self, rows: DeltaInput, taps: Tensor, states: DeltaStates, step: StepInput
    ) -> Tensor:
        _, heads, key_dim, value_dim = states.matrices.shape
        mixed = convolve(rows.mixed, taps, states.histories, step).float()
        both, values = mixed.tensor_split([-heads * value_dim], 1)
        both = both.unflatten(1, (2, -1, key_dim))
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both.repeat_interleave(heads // both.shape[2], 2).unsqueeze(-1).unbind(1)
        values, results = values.unflatten(1, (heads, value_dim)), []
        for row, sequence in enumerate(step.locate_rows()[0]):
            state = states.matrices[step.state_slots[sequence]]
            state *= rows.decays[row, :, None, None]
            error = values[row] - (state * keys[row]).sum(1)
            state += keys[row] * (error * rows.rates[row, :, None]).unsqueeze(1)
            results.append((state * queries[row]).sum(1) / key_dim**0.5)
        return torch.stack(results).flatten(1).to(self.dtype)

    def norm(self, weight: Tensor, epsilon: float) -> Norm:
        return partial(_add_and_normalize, self._to_device_float32(weight), epsilon)

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        return partial(_normalize_groups, self._to_device_float32(weight), epsilon)

    def allocate_cache(self, spec: Heads, layout: CacheLayout, num_pages: int) -> KVCache:
        heads = (layout.layers_per_page, 2, num_pages * self.page_size, spec.num_kv_heads)
        slots = zeros_on(self.device, (*heads, spec.head_dim), self.kv_dtype)
        is_int8 = self.kv_dtype == torch.int8
        scales = zeros_on(self.device, (*heads, 1), torch.float32) if is_int8 else None
        return SlotCache(slots, scales, layout, self.page_size)


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight[indices]


@dataclass(frozen=True)
class DequantizingMatrix:
    weight: PackedWeight
    dtype: torch.dtype  # This is the dtype of the activations.

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> Self:
        packed = weight.pack()
        tensors = {k: v for k, v in vars(packed).items() if isinstance(v, Tensor)}
        moved: dict[str, Any] = {name: each.to(device, copy=True) for name, each in tensors.items()}
        return cls(replace(packed, **moved), dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.weight.order is None else x[:, self.weight.order]
        return F.linear(x, self.weight.dequantize().to(self.dtype))

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.dequantize(indices).to(self.dtype)


def _mix_experts(
    spec: ExpertsSpec, router: Projection, mlps: list[tuple[Projection, Matrix]], x: Tensor
) -> Tensor:
    # Scores of 16 bits often tie. Every backend then chooses the first expert, as `topk` may not.
    ranked = router(x).float().softmax(-1).sort(descending=True, stable=True)
    shares, chosen = ranked.values[:, : spec.per_token], ranked.indices[:, : spec.per_token]
    if spec.normalizes_router_weights:
        shares = shares / shares.sum(-1, keepdim=True)
    results = x.new_empty(*chosen.shape, x.shape[1])
    for expert in chosen.unique().tolist():
        (gated, down), (rows, ranks) = mlps[expert], torch.where(chosen == expert)
        results[rows, ranks] = down(gated(x[rows]))
    return torch.sum(results * shares.unsqueeze(-1), 1).to(x.dtype)


def _multiply_chosen(matrices: list[Matrix], width: int, x: Tensor, chosen: Tensor) -> Tensor:
    results = x.new_empty(*chosen.shape, width)
    for index in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == index)
        results[rows, ranks] = matrices[index](x[rows])
    return results.flatten(0, 1)


def convolve(x: Tensor, taps: Tensor, histories: Tensor, step: StepInput) -> Tensor:
    """Convolve each sequence's rows, after its history, and apply SiLU. The histories move on."""
    past, count = len(taps) - 1, len(step.context_lengths)
    # In `joined`, each sequence's rows follow its history.
    before = np.arange(count) * past
    own = upload(np.arange(len(x)) + (before + past).repeat(step.query_lengths), x.device)
    earlier, latest = (
        upload((before + starts)[:, None] + np.arange(past), x.device)
        for starts in (step.query_starts[:-1], step.query_starts[1:])
    )
    slots = upload(step.state_slots, x.device)
    joined = histories.new_empty(len(x) + count * past, x.shape[1])
    joined[own], joined[earlier] = x.float(), histories[slots]
    histories[slots] = joined[latest]
    sums = joined[past:] * taps[past]
    for tap in range(past):
        sums.addcmul_(joined[tap : tap - past], taps[tap])
    return F.silu(sums[own - past]).to(x.dtype)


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
    scales: Tensor | None  # An int8 cache has a scale for each head of each key and value.
    layout: CacheLayout
    page_size: int

    def attention(self, step: StepInput) -> Attend:
        device, size = self.slots.device, self.page_size
        row_ranges = list(pairwise(step.query_starts.tolist()))
        positions = upload(step.locate_rows()[1], device)
        tables = upload(step.page_tables, device).tensor_split(step.table_starts[1:-1].tolist(), 1)
        # For each sequence, this holds each group's slot for each position.
        contexts = [
            own[:, (seen := torch.arange(length, device=device)) // size] * size + seen % size
            for own, length in zip(tables, step.context_lengths.tolist(), strict=True)
        ]
        ranges_and_contexts = list(zip(row_ranges, contexts, strict=True))
        new_slots = torch.cat(
            [slots[:, start - end :] for (start, end), slots in ranges_and_contexts], 1
        )

        ahead = positions if step.lookahead is None else positions + upload(step.lookahead, device)

        def attend(
            layer: int, qkv: Tensor, rotary: Tensor | None, scoring: Scoring = PLAIN
        ) -> Tensor:
            group, index = self.layout.places[layer]
            kv_heads, head_dim = self.slots.shape[-2:]
            q, k, v = qkv.unflatten(-1, (-1, head_dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
            if rotary is not None:
                q, k = _rotate(q, rotary[positions]), _rotate(k, rotary[positions])
            window, last = self.layout.windows[group], ahead if scoring.looks_ahead else positions
            first = positions + 1 - window if window else torch.zeros_like(positions)
            self._write(index, new_slots[group], torch.stack([k, v]))
            attended = [
                _attend(
                    q[start:end],
                    self._read(index, slots[group]).to(q.dtype),
                    first[start:end],
                    last[start:end],
                    scoring,
                )
                for (start, end), slots in ranges_and_contexts
            ]
            return torch.cat(attended).flatten(1)

        return attend

    def _write(self, index: int, slots: Tensor, keys_and_values: Tensor) -> None:
        if self.scales is not None:
            scales = (keys_and_values.float().abs().amax(-1, keepdim=True) / 127).clamp_(min=1e-30)
            self.scales[index][:, slots] = scales
            keys_and_values = (keys_and_values / scales).round_().to(torch.int8)
        self.slots[index][:, slots] = keys_and_values

    def _read(self, index: int, slots: Tensor) -> Tensor:
        stored = self.slots[index][:, slots]
        return stored if self.scales is None else stored * self.scales[index][:, slots]


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.unsqueeze(1).chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def _attend(
    queries: Tensor, keys_and_values: Tensor, first: Tensor, last: Tensor, scoring: Scoring
) -> Tensor:
    """Attend from each query to the keys from its `first` position to its `last`."""
    keys, values = keys_and_values
    # torch's `is_causal` aligns the first query with the first key, but these queries may follow a
    # cached prefix. So the mask is built explicitly.
    positions = torch.arange(len(keys), device=keys.device)
    visible = (first.unsqueeze(1) <= positions) & (positions <= last.unsqueeze(1))
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (queries, keys, values))
    if not scoring.softcap and scoring.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)
    k, v = (x[0].float().repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (k, v))
    scores = q[0].float() @ k.mT / q.shape[-1] ** 0.5
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(-1, 1, 1).expand(-1, len(queries), 1)], -1)
    attended: Tensor = scores.softmax(-1)[..., : len(keys)] @ v
    return attended.transpose(0, 1).to(queries.dtype)
