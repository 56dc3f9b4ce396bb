"""Allocation of large buffers in host memory."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

ARENA_BYTES, CACHE_LINE = 256 * 2**20, 64
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
# glibc stops adjusting its thresholds once one is set. These are the values that they grow to.
USUAL_MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 65536}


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


@contextlib.contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Let tensors of any size reuse each other's memory, and return it all at the end.

    glibc maps each block of over 32 MiB anew, and faulting its pages in takes longer than a norm or
    an activation does.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    set_option(M_TRIM_THRESHOLD, 2**31 - 1)
    set_option(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        for option, value in USUAL_MALLOC_OPTIONS.items():
            set_option(option, value)
        return_freed_memory()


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
