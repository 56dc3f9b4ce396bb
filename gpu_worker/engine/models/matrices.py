"""Reads weight matrices from a checkpoint, however they are quantised, a shard at a time.

| Format             | Values                                | Scales and zero points        |
|--------------------|---------------------------------------|-------------------------------|
| compressed-tensors | `weight_packed` [out, in / 8]         | [out, group], [out / 8, group]|
| ... and FP8        | `weight` [out, in], of int8 or FP8    | one for each block of values  |
| GPTQ               | `qweight` [in / 8, out]               | [group, out], [group, out / 8]|
| AWQ                | `qweight` [in, out / 8], interleaved  | [group, out], [group, out / 8]|
| MXFP4 experts      | `_blocks` [expert, out, group, 16]    | [expert, out, group] exponents|

A "/ 8" means that an int32 holds eight unsigned 4-bit values, or else four 8-bit values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.engine.backends.quantization import (
    FP8,
    SENSITIVE_SCHEMES,
    Index,
    QuantizedWeight,
    ValueType,
    Weight,
    quantize,
)
from gpu_worker.engine.config.quantization import MXFP4_GROUP
from gpu_worker.engine.config.spec import QuantizationSpec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.models.weights import Weights
from gpu_worker.engine.options import Quantization

ALL = slice(None)
# AWQ stores the nth of eight values in this half-byte of a word.
AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]
# GPTQ's first format subtracts 1 from each zero point in a word, by the width of the values.
GPTQ_ZERO_OFFSETS = {4: 0x11111111, 8: 0x01010101}
MAX_BALANCING = 16  # No column is scaled by more than this, even if it is nearly all zeros.


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix in a memory-mapped file. Only the rows and columns that are asked for are read."""

    read_block: Callable[[slice, slice], Weight]
    # If the quantisation groups are scattered, this order of the columns brings them together.
    column_order: Tensor | None = None
    # If the matrix is rounded to int4 as it is read, and so may be balanced, these are its weights.
    unrounded: Tensor | None = None

    def read(self, rows: Index = ALL, columns: Index = ALL) -> Weight:
        block = self.read_block(*(ALL if isinstance(i, Tensor) else i for i in (rows, columns)))
        block = block[rows] if isinstance(rows, Tensor) else block
        return block[:, columns] if isinstance(columns, Tensor) else block

    def from_row(self, first: int, count: int) -> "StoredMatrix":
        """Return one of several matrices that are stored as one."""

        def read_block(rows: slice, columns: slice) -> Weight:
            own = range(first, first + count)[rows]
            return self.read_block(slice(own.start, own.stop), columns)

        unrounded = None if self.unrounded is None else self.unrounded[first : first + count]
        return replace(self, read_block=read_block, unrounded=unrounded)


class MatrixReader:
    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        stored: QuantizationSpec | None = None,
        scheme: Quantization = "none",
    ) -> None:
        """Read matrices that are `stored` quantised, or else quantise them to `scheme`."""
        self._weights = weights
        self._device = device
        self._stored = stored
        self._scheme = scheme

    def open(
        self, name: str, width: int, depth: int, *, is_sensitive: bool = False
    ) -> StoredMatrix:
        """Open a module's matrix, which has a row for each of `width` outputs.

        Embeddings and routers are sensitive, so `--quantize` rounds them to int8 at most.
        """
        if self._stored and f"{name}.qweight" in self._weights:
            return self._open_gptq_or_awq(name, width, depth, self._stored)
        if self._stored and f"{name}.weight_packed" in self._weights:
            return self._open_packed(name, width, depth, self._stored)
        weight = self._weights.take(f"{name}.weight", width, depth)
        if self._stored and weight.dtype in (torch.int8, FP8):
            return self._open_bytes(name, weight, self._stored)
        return self.of_tensor(name, weight, is_sensitive=is_sensitive)

    def has(self, name: str) -> bool:
        return any(f"{name}.{p}" in self._weights for p in ("weight", "qweight", "weight_packed"))

    def read_mxfp4(self, name: str, count: int, width: int, depth: int) -> Iterator[Weight]:
        """Yield each matrix of a stack of experts, as gpt-oss stores them."""
        shape, groups = (count, width, depth // MXFP4_GROUP), torch.arange(depth) // MXFP4_GROUP
        blocks = self._weights.take(f"{name}_blocks", *shape, MXFP4_GROUP // 2)
        exponents = self._weights.take(f"{name}_scales", *shape)
        if (blocks.dtype, exponents.dtype) != (torch.uint8, torch.uint8):
            raise SetupError(f"The MXFP4 weights of {name} are not stored as bytes")
        for pairs, exponent in zip(blocks, exponents, strict=True):
            pairs = pairs.to(self._device)
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).view(torch.int8)
            # A code is a sign and a size. The levels are twice the values, so the scales halve.
            values = torch.where(codes < 8, codes, 7 - codes)
            scales = torch.exp2(exponent.to(self._device).float() - 128).bfloat16()
            yield QuantizedWeight("fp4", values, scales, None, groups)

    def of_tensor(self, name: str, weight: Tensor, *, is_sensitive: bool = False) -> StoredMatrix:
        if not weight.is_floating_point() or weight.itemsize == 1:
            raise SetupError(
                f"{name} is stored as {weight.dtype}, in a way that is not supported or that the "
                "model's quantization_config does not describe"
            )
        scheme = SENSITIVE_SCHEMES[self._scheme] if is_sensitive else self._scheme
        if scheme == "none":
            return StoredMatrix(lambda rows, columns: weight[rows, columns])
        # Whole rows are quantised, so that the values do not depend on the number of shards.
        return StoredMatrix(
            lambda rows, columns: quantize(weight[rows].to(self._device), scheme)[:, columns],
            unrounded=weight if scheme == "int4" else None,
        )

    def balance(self, matrices: list[StoredMatrix]) -> tuple[list[StoredMatrix], Tensor | float]:
        """Even out the columns of the last of some matrices that share an input, before rounding.

        A model's largest inputs often meet its smallest weights, which four bits ruin. Return the
        matrices with each column divided by a factor, and those factors for their input.
        """
        weights = [matrix.unrounded for matrix in matrices if matrix.unrounded is not None]
        if len(weights) < len(matrices):
            return matrices, 1
        sizes = weights[-1].float().norm(dim=0).clamp_(min=1e-30)
        # Half of the difference is removed, since all of it would coarsen the other matrices.
        factors = (sizes / sizes.median()).sqrt_().clamp_(1 / MAX_BALANCING, MAX_BALANCING)
        return [self.of_tensor("", weight / factors) for weight in weights], factors

    def _open_bytes(self, name: str, weight: Tensor, spec: QuantizationSpec) -> StoredMatrix:
        # Despite its name, `weight_scale_inv` is also multiplied with the values.
        scales = self._optional(f"{name}.weight_scale_inv")
        scales = self._weights.take(f"{name}.weight_scale") if scales is None else scales
        zeros, values = self._optional(f"{name}.weight_zero_point"), weight.view(torch.int8)
        if zeros is not None and not zeros.float().any():
            zeros = None
        if zeros is not None and (zeros.dtype, weight.dtype) != (torch.int8, torch.int8):
            raise SetupError(f"{name} has zero points of {zeros.dtype}, which is not supported")
        return self._quantized(
            name,
            spec,
            "fp8" if weight.dtype == FP8 else "int8",
            weight.shape,
            lambda rows, columns: values[rows, columns].to(self._device),
            scales=scales,
            zeros=zeros,
            stored_groups=self._optional(f"{name}.weight_g_idx"),
        )

    def _open_packed(
        self, name: str, width: int, depth: int, spec: QuantizationSpec
    ) -> StoredMatrix:
        words = self._weights.take(f"{name}.weight_packed")
        bits = _bits_in(name, words, width, depth)
        self._optional(f"{name}.weight_shape")
        if (zeros := self._optional(f"{name}.weight_zero_point")) is not None:
            # Older versions of compressed-tensors do not pack the zero points.
            zeros = zeros if zeros.dtype == torch.int8 else self._unpack(zeros.T, bits, width).T
        return self._quantized(
            name,
            spec,
            "int4" if bits == 4 else "int8",
            (width, depth),
            lambda rows, columns: self._unpack(words[rows], bits, depth, columns),
            scales=self._weights.take(f"{name}.weight_scale"),
            zeros=zeros,
            stored_groups=self._optional(f"{name}.weight_g_idx"),
        )

    def _open_gptq_or_awq(
        self, name: str, width: int, depth: int, spec: QuantizationSpec
    ) -> StoredMatrix:
        words, zeros = (self._weights.take(f"{name}.{part}") for part in ("qweight", "qzeros"))
        is_awq = spec.packing == "awq"
        bits = (
            _bits_in(name, words, depth, width) if is_awq else _bits_in(name, words.T, width, depth)
        )

        def read_values(rows: slice, columns: slice) -> Tensor:
            if is_awq:
                return self._unpack(words[columns], bits, width, rows, is_awq=True).T
            return self._unpack(words.T[rows], bits, depth, columns)

        # A symmetric matrix has its zero points in the middle of the range. Other engines do not
        # read them, so some tools store them in one of GPTQ's formats and name the other.
        points = self._unpack(zeros, bits, width, is_awq=is_awq)
        is_symmetric = not points.any() or (not is_awq and bool((points == -1).all()))
        if spec.packing == "gptq":
            points = self._unpack(zeros + GPTQ_ZERO_OFFSETS[bits], bits, width)
        return self._quantized(
            name,
            spec,
            "int4" if bits == 4 else "int8",
            (width, depth),
            read_values,
            scales=self._weights.take(f"{name}.scales").T,
            zeros=None if is_symmetric else points.T,
            stored_groups=self._optional(f"{name}.g_idx"),
        )

    def _quantized(
        self,
        name: str,
        spec: QuantizationSpec,
        value_type: ValueType,
        shape: tuple[int, ...],
        read_values: Callable[[slice, slice], Tensor],
        *,
        scales: Tensor,
        zeros: Tensor | None,
        stored_groups: Tensor | None,
    ) -> StoredMatrix:
        width, depth = shape
        if not scales.is_floating_point() or (
            zeros is not None and zeros.numel() != scales.numel()
        ):
            raise SetupError(f"The scales or zero points of {name} are in an unknown layout")
        scales = scales.view(-1, 1) if scales.dim() < 2 else scales
        scales = scales if scales.itemsize == 2 else scales.float()
        block_rows, block_columns = _block_size(name, spec, scales, width, depth)
        groups = torch.arange(depth) // block_columns
        if stored_groups is not None:
            if not stored_groups.sort().values.long().equal(groups):
                raise SetupError(f"The g_idx of {name} does not fit its group size")
            groups = stored_groups.long()

        def read_block(rows: slice, columns: slice) -> Weight:
            blocks = torch.arange(width)[rows] // block_rows
            return QuantizedWeight(
                value_type,
                read_values(rows, columns),
                scales[blocks].to(self._device),
                None if zeros is None else zeros.view(scales.shape)[blocks].to(self._device),
                groups[columns],
                spec.rounds_activations and value_type != "int4",
            )

        is_scattered = bool((groups.diff() < 0).any())
        return StoredMatrix(read_block, groups.argsort(stable=True) if is_scattered else None)

    def _unpack(
        self, words: Tensor, bits: int, length: int, wanted: slice = ALL, *, is_awq: bool = False
    ) -> Tensor:
        """Return the `wanted` part of the `length` values in each row of words, as signed bytes."""
        span, per_word = range(length)[wanted], 32 // bits
        words = words[:, span.start // per_word : -(-span.stop // per_word)]
        values = words.to(self._device).flatten().clone().view(torch.uint8)
        if bits == 4:
            values = torch.stack([values & 15, values >> 4], -1)
        if is_awq:
            values = values.view(-1, 8)[:, AWQ_POSITIONS]
        values = values.view(len(words), -1)[:, span.start % per_word :][:, : len(span)]
        return (values - (1 << (bits - 1))).view(torch.int8)

    def _optional(self, name: str) -> Tensor | None:
        return self._weights.take(name) if name in self._weights else None


def _bits_in(name: str, words: Tensor, rows: int, length: int) -> int:
    """Return the width of the values that are packed in each row of words."""
    for bits in (4, 8):
        if (words.dtype, words.shape) == (torch.int32, (rows, -(-length * bits // 32))):
            return bits
    raise SetupError(f"The packed weights of {name} do not fit the sizes in config.json")


def _block_size(
    name: str, spec: QuantizationSpec, scales: Tensor, width: int, depth: int
) -> tuple[int, int]:
    """Return how many rows and columns share a scale. A model's modules may differ in this."""
    sizes = {(min(rows, width), min(columns, depth)) for rows, columns in spec.blocks}
    fitting = [
        (rows, columns)
        for rows, columns in sizes | {(1, depth), (width, depth)}
        if scales.shape == (-(-width // rows), -(-depth // columns))
    ]
    if len(fitting) != 1:
        raise SetupError(
            f"The scales of {name} are {list(scales.shape)}, and the model's quantization_config "
            "does not say which weights each is for"
        )
    return fitting[0]
