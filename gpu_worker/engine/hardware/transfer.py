"""Copies between the host and a GPU that do not block the host on work queued earlier.

The copies go through pinned memory, which torch pools and reuses only after a copy has finished.
When the device is the CPU, nothing is copied.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def indices(values: Iterable[int], like: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.int64), like.device)


def column(values: Iterable[float], like: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.float32), like.device).unsqueeze(-1)


class ArrayBuffer:
    """Named int32 arrays that lie end to end on a device, so that one copy updates them all."""

    def __init__(self, sizes: Mapping[str, int], memory: Tensor) -> None:
        self._memory, self._sizes = memory, sizes
        self._starts = dict(zip(sizes, accumulate(map(_aligned, sizes.values()), initial=0)))  # noqa: B905
        self.tensors = {name: memory[at : at + sizes[name]] for name, at in self._starts.items()}

    @staticmethod
    def total_size(sizes: Mapping[str, int]) -> int:
        return sum(map(_aligned, sizes.values()))

    @classmethod
    def holding(cls, arrays: Mapping[str, NDArray[Any]], device: torch.device) -> Self:
        sizes = {name: array.size for name, array in arrays.items()}
        buffer = cls(sizes, torch.empty(cls.total_size(sizes), dtype=torch.int32, device=device))
        buffer.fill(arrays)
        return buffer

    def fill(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Copy the arrays in. Each but the last in the buffer is padded with zeros to its size."""
        last = next(reversed(self._starts))
        size = self._starts[last] + arrays[last].size
        staging = torch.zeros(size, dtype=torch.int32, pin_memory=self._memory.is_cuda)
        values = staging.numpy()
        for name, array in arrays.items():
            # An array that is too large then raises an error, instead of overwriting the next.
            values[self._starts[name] :][: self._sizes[name]][: array.size] = array.reshape(-1)
        self._memory[:size].copy_(staging, non_blocking=True)


def _aligned(size: int) -> int:
    """Round up to 16 bytes, since Triton compiles a kernel again for a pointer that is not."""
    return size + -size % 4


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        """Wait for this copy, but not for work queued after it, and return the values."""
        if self._copied:
            self._copied.synchronize()
        return self._copy.tolist()
