"""Weight matrices for the CPU matmul kernels, packed once into panels of BLOCK output features."""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import (
    COLUMN_LENGTH,
    MAX_INT16_WEIGHT,
    Format,
    Gate,
    Matrix,
    ValueType,
)
from gpu_worker.engine.backends.cpu.amx import multiply_with_torch
from gpu_worker.engine.backends.cpu.launcher import Launcher
from gpu_worker.engine.backends.host_memory import Arena
from gpu_worker.engine.backends.quantization import PackedWeight, Weight, row_slices
from gpu_worker.engine.backends.reference import ACTIVATIONS

BLOCK = 16


class PackedMatrix:
    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        weight: Weight,
        dtype: torch.dtype,
        gate: Gate = Gate.none,
        bias: Tensor | None = None,
    ) -> None:
        """Pack a weight that is multiplied in `dtype`. A gated one has its gate's rows first."""
        self._launcher, self._arena, self._gate = launcher, arena, gate
        columns, self._depth = weight.shape
        self._width = columns if gate is Gate.none else columns // 2
        self._scales = torch.ones(columns + -columns % (2 * BLOCK))
        self._bias = None if bias is None else F.pad(bias.float(), (0, -columns % (2 * BLOCK)))
        if gate is not Gate.none:
            # The gate's panels alternate with those of the up projection.
            weight = weight[torch.arange(columns).view(2, -1, BLOCK).transpose(0, 1).flatten()]
        if isinstance(weight, Tensor):
            self.native = self._pack_dense(weight, dtype)
        elif (packed := weight.pack()).value_type == "int8" and packed.has_row_scales:
            self._scales[:columns] = packed.scales[:, 0]
            is_w8a8 = packed.rounds_activations and dtype != torch.float32
            if is_w8a8 and launcher.kernels.multiplies_bytes:
                panels = self._to_panels(_as_unsigned(packed), interleave=4)
            else:
                panels = self._to_panels(packed.values, interleave=2)
            self.native = self._native(panels)
        else:
            self.native = self._pack_quantized(packed, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if self._launcher.prefers_torch(len(x)) and self._panels.dtype == torch.bfloat16:
            return self.multiply_with_torch(x)
        with self._launcher.launch(len(x), self._width, consumes=x) as (program, out):
            program.linear(self.native, x.numpy(), out.numpy())
        return out

    def multiply_with_torch(self, x: Tensor) -> Tensor:
        out = multiply_with_torch(x, self._panels, self._gate.name)
        if self._bias is not None:
            out += self._bias
        if (activation := self.native.activation) is not Gate.none:
            out = ACTIVATIONS[activation.name](out)
        return out[:, : self._width].contiguous()

    def rows(self, indices: Tensor) -> Tensor:
        with self._launcher.launch(len(indices), self._depth) as (program, out):
            program.lookup(self.native, indices.numpy(), out.numpy())
        return out

    def _pack_dense(self, weight: Tensor, dtype: torch.dtype) -> Matrix:
        if dtype == torch.int16:
            for rows in row_slices(len(weight)):
                self._scales[rows] = _int16_scales(weight[rows].float())
        matrix = self._native(self._new_panels(self._depth, dtype, 4 // dtype.itemsize))
        fill, threads = self._launcher.kernels.fill_panels, torch.get_num_threads()
        if weight.dtype == torch.bfloat16:
            fill(matrix, as_numpy(weight.contiguous()), 0, threads)
        else:
            for rows in row_slices(len(weight)):
                fill(matrix, weight[rows].float().contiguous().numpy(), rows.start, threads)
        return matrix

    def _pack_quantized(self, weight: PackedWeight, dtype: torch.dtype) -> Matrix:
        if dtype != torch.float32 and weight.value_type != "fp8":
            dtype = torch.int16  # The kernels unpack integers in registers, and scale their sums.
        elif dtype == torch.int16:
            for rows in row_slices(len(weight.values)):
                self._scales[rows] = _int16_scales(weight.dequantize(rows))
        self._panels = self._to_panels(_as_unsigned(weight).view(torch.int32))
        zeros = None if weight.zeros is None else self._to_panels(weight.zeros).flatten(1).numpy()
        return Matrix.quantized(
            self._panels.flatten(1).numpy(),
            ValueType[weight.value_type],
            as_numpy(self._to_panels(weight.scales).flatten(1)),
            zeros,
            weight.group_size,
            None if weight.order is None else weight.order.numpy(),
            self._depth,
            Format[str(dtype).removeprefix("torch.")],
            self._scales.numpy(),
            self._width,
            self._gate,
            self._biases(),
        )

    def _native(self, panels: Tensor) -> Matrix:
        self._panels, scales = panels, self._scales.numpy()
        return Matrix(as_numpy(panels.flatten(1)), scales, self._width, self._gate, self._biases())

    def _biases(self) -> NDArray[Any] | None:
        return None if self._bias is None else self._bias.numpy()

    def _new_panels(self, depth: int, dtype: torch.dtype, interleave: int) -> Tensor:
        shape = (len(self._scales) // BLOCK, depth // interleave, BLOCK, interleave)
        return self._arena.zeros(shape, dtype)

    def _to_panels(self, values: Tensor, interleave: int = 1) -> Tensor:
        panels = self._new_panels(values.shape[1], values.dtype, interleave)
        values = F.pad(values, (0, 0, 0, -len(values) % BLOCK)).contiguous()
        # Interleaved values are moved as one integer, which is several times faster.
        unit = {1: torch.int8, 2: torch.int16, 4: torch.int32}[interleave * values.itemsize]
        blocks = values.view(unit).unflatten(0, (-1, BLOCK)).transpose(1, 2)
        panels.view(unit)[: len(blocks), ..., 0] = blocks
        return panels


def as_numpy(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _as_unsigned(weight: PackedWeight) -> Tensor:
    """Add half of their range to integer values, by flipping their sign bits."""
    sign_bits = {"int4": 0x88, "fp4": 0x88, "int8": 0x80, "fp8": 0}
    return weight.values.view(torch.uint8) ^ sign_bits[weight.value_type]


def _int16_scales(weight: Tensor) -> Tensor:
    """Return the scale that makes each row fit int16.

    The scales are powers of two, so a bfloat16 weight stays exact unless it is tiny for its row.
    """
    min_scales = torch.maximum(
        weight.norm(dim=1) / COLUMN_LENGTH,
        torch.maximum(weight.amax(1), -weight.amin(1)) / MAX_INT16_WEIGHT,
    )
    return torch.exp2(torch.frexp(min_scales.clamp_(min=1e-30)).exponent.float())
