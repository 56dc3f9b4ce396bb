"""What this machine can do at best, with the kernels and the threads that a model would get."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend

MEMORY_BYTES = 2**30  # far more than any cache


@dataclass(frozen=True)
class Rates:
    """Each a second."""

    product_operations: float
    attention_operations: float
    bytes_read: float

    def __str__(self) -> str:
        return (
            f"At best: products {self.product_operations / 1e9:.0f} G operations/s, "
            f"attention {self.attention_operations / 1e9:.0f} GFLOP/s, "
            f"memory {self.bytes_read / 1e9:.1f} GB/s"
        )

    @classmethod
    def of(cls, backend: CpuBackend) -> Self:
        caching = CpuBackend(backend.dtype, backend.instruction_set)
        return cls(peak_rate(backend), peak_rate(caching), _bandwidth(caching))


def peak_rate(backend: CpuBackend) -> float:
    """Of products whose operands never leave the first-level cache."""
    like = backend.matrix(torch.ones(32, 16)).native
    return best_rate(partial(backend.kernels.saturate, like, 100_000))


def best_rate(work: Callable[[], float], tries: int = 30) -> float:
    """`work` returns how much it did."""

    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(tries))


def _bandwidth(backend: CpuBackend) -> float:
    """The better of torch's sum and our product of one row."""
    values = torch.ones(MEMORY_BYTES // backend.dtype.itemsize // 1024, 1024, dtype=backend.dtype)
    readers = values.view(torch.float32).sum, partial(backend.matrix(values), torch.ones(1, 1024))

    def read(reader: Callable[[], object]) -> float:
        reader()
        return MEMORY_BYTES

    return max(best_rate(partial(read, reader)) for reader in readers)
