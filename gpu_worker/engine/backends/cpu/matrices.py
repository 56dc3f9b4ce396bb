"""Weight matrices for the CPU matmul kernels, packed once into panels of BLOCK output features."""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import COLUMN_LENGTH, Gate, Matrix
from gpu_worker.engine.backends.cpu.amx import multiply_with_torch
from gpu_worker.engine.backends.cpu.launcher import Launcher
from gpu_worker.engine.backends.host_memory import Arena
from gpu_worker.engine.backends.quantization import row_slices, to_int8

BLOCK = 16


class PackedMatrix:
    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        weight: Tensor,
        dtype: torch.dtype,
        gate: Gate = Gate.none,
        bias: Tensor | None = None,
    ) -> None:
        self._launcher = launcher
        columns, self._depth = weight.shape
        self._width = columns if gate is Gate.none else columns // 2
        padded, interleave = columns + -columns % (2 * BLOCK), 1 if dtype == torch.float32 else 2
        panels = arena.zeros((padded // BLOCK, self._depth // interleave, BLOCK, interleave), dtype)
        scales = torch.ones(padded)
        for first, part in row_slices(weight):
            values, scales[first : first + len(part)] = _convert(part, dtype)
            values = F.pad(values, (0, 0, 0, -len(values) % BLOCK))
            blocks = values.view(-1, BLOCK, self._depth // interleave, interleave).transpose(1, 2)
            panels[first // BLOCK :][: len(blocks)] = blocks
        self._panels, self._gate = panels, gate
        self._bias = None if bias is None else F.pad(bias.float(), (0, padded - columns))
        biases = None if self._bias is None else self._bias.numpy()
        self.native = Matrix(as_numpy(panels.flatten(1)), scales.numpy(), self._width, gate, biases)

    def __call__(self, x: Tensor) -> Tensor:
        if self._launcher.prefers_torch(len(x)):
            return self.multiply_with_torch(x)
        with self._launcher.launch(len(x), self._width, consumes=x) as (program, out):
            program.linear(self.native, x.numpy(), out.numpy())
        return out

    def multiply_with_torch(self, x: Tensor) -> Tensor:
        out = multiply_with_torch(x, self._panels, self._gate.name)
        if self._bias is not None:
            out += self._bias
        return out[:, : self._width].contiguous()

    def rows(self, indices: Tensor) -> Tensor:
        with self._launcher.launch(len(indices), self._depth) as (program, out):
            program.lookup(self.native, indices.numpy(), out.numpy())
        return out


def as_numpy(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _convert(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the weight's values converted to `dtype`, and the scale of each output feature."""
    if dtype == torch.int8:
        return to_int8(weight)
    if dtype == torch.int16:
        return _to_int16(weight)
    return weight.to(dtype), torch.ones(len(weight))


def _to_int16(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int16 values, and the scale of each row.

    The scales are powers of two, so a bfloat16 weight stays exact unless it is tiny for its row.
    """
    weight = weight.float()
    min_scales = torch.maximum(weight.norm(dim=1) / COLUMN_LENGTH, weight.abs().amax(1) / 32767)
    scales = torch.exp2(torch.frexp(min_scales.clamp_(min=1e-30)).exponent.float())
    return (weight / scales.unsqueeze(1)).round_().short(), scales
