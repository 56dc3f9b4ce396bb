"""Quantised weight matrices, in the two forms that every checkpoint format and backend share.

A `QuantizedWeight` can be indexed like a tensor, so the loader fuses, permutes and shards it as it
does a dense weight. A backend then packs it into a `PackedWeight`, which is the form that is kept.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.config.quantization import MIN_GROUP
from gpu_worker.engine.options import Quantization

log = logging.getLogger(__name__)

SLICE_ROWS = 1024
INT4_GROUP = 32  # With a 16-bit scale for each group, a weight takes 4.5 bits.
MAX_GROUP = 2**20  # The kernels need a power of two, so a packed group divides this.
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# This says how each scheme rounds the embeddings, the output head and the routers of experts.
SENSITIVE_SCHEMES: dict[Quantization, Quantization] = {
    "none": "none",
    "int8": "int8",
    "w8a8": "int8",
    "int4": "int8",
    "fp8": "none",
}

# An fp4 value is stored as an int4 that names one of these levels, from -8 for the first. They are
# twice the values of MXFP4, so that they are whole numbers.
FP4_LEVELS = (-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12)
FOUR_BIT_TYPES = ("int4", "fp4")

ValueType = Literal["int4", "int8", "fp8", "fp4"]
Index = slice | Tensor


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of `(value - zero) * scale`, where a scale covers `group_size` adjacent columns."""

    value_type: ValueType
    # These are int8: the bits of an FP8 value, or two 4-bit values with the first in the low half.
    values: Tensor
    scales: Tensor  # The shape is [row, group].
    zeros: Tensor | None
    group_size: int  # This is a power of two, unless there is only one group.
    # If this is set, column i multiplies the input's feature order[i].
    order: Tensor | None
    # The checkpoint was made for matmuls that round their inputs to 8 bits as well.
    rounds_activations: bool

    @property
    def depth(self) -> int:
        return self.values.shape[-1] * (2 if self.value_type in FOUR_BIT_TYPES else 1)

    @property
    def has_row_scales(self) -> bool:
        """Return whether the values can be multiplied as they are, and scaled afterwards."""
        return self.scales.shape[-1] == 1 and self.zeros is None

    def dequantize(self, rows: Index = slice(None)) -> Tensor:
        """Return some rows in float32, with their columns as they are stored."""
        values = self.values[rows]
        if self.value_type in FOUR_BIT_TYPES:
            values = torch.stack([values << 4 >> 4, values >> 4], -1).flatten(1)
        values = _as_floats(values, self.value_type)

        def by_column(by_group: Tensor) -> Tensor:
            return by_group[rows].repeat_interleave(self.group_size, 1)[:, : self.depth]

        if self.zeros is not None:
            values -= by_column(self.zeros)
        return values.mul_(self.scales[rows] if self.has_row_scales else by_column(self.scales))


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of `(value - zero) * scale`, with one byte for each value."""

    value_type: ValueType
    values: Tensor  # These are int8, even where they hold the bits of an FP8 value.
    scales: Tensor  # The shape is [row, group].
    zeros: Tensor | None  # These are int8 and shaped like the scales. None means that all are 0.
    # This is the group of each column, on the CPU. GPTQ's "act order" scatters a group's columns.
    groups: Tensor
    rounds_activations: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Index | tuple[Index, Index]) -> Self:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return replace(
            self,
            values=self.values[rows][:, columns],
            scales=self.scales[rows],
            zeros=None if self.zeros is None else self.zeros[rows],
            groups=self.groups[columns],
        )

    def pack(self) -> PackedWeight:
        """Bring each group's columns together, and store 4-bit values in pairs."""
        groups, order = self.groups.sort(stable=True)
        counts = groups.unique_consecutive(return_counts=True)[1].tolist()
        # Only the last group may be shorter than the rest. A shard can begin inside a group, so the
        # groups are cut into pieces of a size that fits them all.
        size = math.gcd(MAX_GROUP, *counts[:-1]) if len(counts) > 1 else len(groups)
        values = self.values
        if size < MIN_GROUP and len(counts) > 1:
            return self._pack_padded(order, counts)
        if is_scattered := not groups.equal(self.groups):
            values = values[:, order]
        if self.value_type in FOUR_BIT_TYPES:
            values = values[:, 0::2] & 15 | values[:, 1::2] << 4
        return PackedWeight(
            self.value_type,
            values.contiguous(),
            self.scales[:, groups[::size]],
            None if self.zeros is None else self.zeros[:, groups[::size]],
            size,
            order.to(values.device, torch.int32) if is_scattered else None,
            self.rounds_activations,
        )

    def _pack_padded(self, order: Tensor, counts: list[int]) -> PackedWeight:
        """Pack groups of ragged sizes, by filling each up with columns whose weights are 0."""
        parts = [F.pad(part, (0, -len(part) % MIN_GROUP), value=-1) for part in order.split(counts)]
        order = torch.cat([torch.where(part < 0, part[0], part) for part in parts])
        padded, is_padding = self[:, order], torch.cat(parts) < 0
        zeros = 0 if self.zeros is None else self.zeros[:, padded.groups[is_padding]]
        padded.values[:, is_padding] = zeros
        return replace(padded.pack(), order=order.to(self.values.device, torch.int32))

    def dequantize(self) -> Tensor:
        values = _as_floats(self.values, self.value_type)
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values.mul_(self.scales[:, self.groups])


Weight = Tensor | QuantizedWeight


def _as_floats(values: Tensor, value_type: ValueType) -> Tensor:
    if value_type == "fp4":
        return torch.tensor(FP4_LEVELS, device=values.device).float()[values.int() + 8]
    return (values.view(FP8) if value_type == "fp8" else values).float()


def to_dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def scaled(weight: Weight, factor: float) -> Weight:
    if isinstance(weight, Tensor):
        return weight.float() * factor
    return replace(weight, scales=weight.scales.float() * factor)


def made_alike(weights: Sequence[Weight], *, same_groups: bool = False) -> Sequence[Weight]:
    """Return matrices that one kernel can multiply together, dequantising them if they differ."""
    first = weights[0]

    def is_like_first(weight: Weight) -> bool:
        if isinstance(first, Tensor) or isinstance(weight, Tensor):
            return isinstance(first, Tensor) and isinstance(weight, Tensor)
        return (
            weight.value_type == first.value_type
            and weight.scales.shape[1] == first.scales.shape[1]
            and (weight.zeros is None) == (first.zeros is None)
            and (not same_groups or weight.groups.equal(first.groups))
        )

    if all(map(is_like_first, weights)):
        return weights
    log.warning("Matrices that are multiplied together are quantised differently; unpacking them")
    return [to_dense(weight).cpu() for weight in weights]


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Join the rows of matrices that share an input."""
    weights = made_alike(weights, same_groups=True)
    if not (parts := [weight for weight in weights if isinstance(weight, QuantizedWeight)]):
        return torch.cat(list(map(to_dense, weights)))
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def row_slices(rows: int) -> Iterator[slice]:
    """Divide a matrix's rows, so that converting it needs no float32 copy of the whole."""
    return (slice(first, min(first + SLICE_ROWS, rows)) for first in range(0, rows, SLICE_ROWS))


def quantize(weight: Tensor, scheme: Quantization) -> Weight:
    """Round each weight to the nearest value of a `--quantize` scheme."""
    if scheme == "none":
        return weight
    parts = (weight[rows].float() for rows in row_slices(len(weight)))
    if scheme == "int4":
        return concatenate([_to_int4(part) for part in parts])
    return concatenate([_to_8_bits(part, scheme) for part in parts])


def _to_8_bits(weight: Tensor, scheme: Quantization) -> QuantizedWeight:
    is_fp8 = scheme == "fp8"
    scales = (weight.abs().amax(1, keepdim=True) / (FP8_MAX if is_fp8 else 127)).clamp_(min=1e-30)
    ratios = weight / scales
    values = ratios.to(FP8).view(torch.int8) if is_fp8 else ratios.round_().to(torch.int8)
    groups = torch.zeros(weight.shape[1], dtype=torch.int64)
    return QuantizedWeight(
        "fp8" if is_fp8 else "int8", values, scales, None, groups, scheme != "int8"
    )


def _to_int4(weight: Tensor) -> QuantizedWeight:
    depth = weight.shape[1]
    grouped = F.pad(weight, (0, -depth % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))
    low, high = grouped.amin(2, keepdim=True), grouped.amax(2, keepdim=True)
    # The values run from -8 to 7. A scale's sign is chosen so that the largest weight becomes -8.
    scales = (
        torch.where(high > -low, high.clamp(min=1e-30), low.clamp(max=-1e-30)) / -8
    ).bfloat16()
    values = (grouped / scales.float()).round_().clamp_(max=7).flatten(1)[:, :depth]
    groups = torch.arange(depth) // INT4_GROUP
    return QuantizedWeight("int4", values.to(torch.int8), scales.squeeze(2), None, groups)
