"""Allocation of large buffers in host memory."""

import contextlib
import ctypes
import math
import mmap

import torch
from torch import Tensor

ARENA_BYTES, CACHE_LINE = 256 * 2**20, 64


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return zeros that take memory only when written, in huge pages if Linux provides them."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def zeros_on(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if device.type == "cpu":
        return lazy_zeros(shape, dtype)
    return torch.zeros(shape, dtype=dtype, device=device)


def return_freed_memory() -> None:
    """Return freed heap memory to the operating system.

    glibc would otherwise keep the 100 MiB or more that is freed while weights are packed.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Arena:
    """Allocates tensors back to back in large buffers, so that small tensors get huge pages too."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros((max(size, ARENA_BYTES),), torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken.view(dtype).view(shape)
