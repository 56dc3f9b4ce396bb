"""Large buffers in the CPU's memory."""

import contextlib
import ctypes
import math
import mmap

import torch
from torch import Tensor

ARENA_BYTES, CACHE_LINE = 256 * 2**20, 64


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take memory only as they are written, in huge pages where the kernel has them."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def return_freed_memory() -> None:
    """glibc otherwise keeps what was freed while the weights were packed: 100 MiB and more."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Arena:
    """Lays tensors end to end, since one that is smaller than a huge page gets none by itself."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros((max(size, ARENA_BYTES),), torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken.view(dtype).view(shape)
