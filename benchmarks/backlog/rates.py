"""Measures this CPU's peak arithmetic rates and memory bandwidth, with the engine's own kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.quantization import quantize
from gpu_worker.engine.options import Quantization

MEMORY_BYTES = 2**30  # The bandwidth test reads this much, to overflow the CPU's caches.


@dataclass(frozen=True)
class Rates:
    """Peak arithmetic and memory rates, all per second."""

    matmul_operations: float
    attention_operations: float
    bytes_read: float

    def __str__(self) -> str:
        return (
            f"Peak rates: matmul {self.matmul_operations / 1e9:.0f} G operations/s, "
            f"attention {self.attention_operations / 1e9:.0f} GFLOP/s, "
            f"memory {self.bytes_read / 1e9:.1f} GB/s"
        )

    @classmethod
    def measure(cls, backend: CpuBackend, scheme: Quantization) -> Self:
        attention_backend = CpuBackend(backend.dtype, backend.instruction_set)
        return cls(
            peak_rate(backend, scheme), peak_rate(attention_backend), _bandwidth(attention_backend)
        )


def peak_rate(backend: CpuBackend, scheme: Quantization = "none") -> float:
    """Return the operations per second of a matmul whose operands stay in the L1 cache."""
    matrix = backend.matrix(quantize(torch.ones(32, 256), scheme)).native
    return best_rate(partial(backend.kernels.saturate, matrix, 200, torch.get_num_threads()))


def best_rate(work: Callable[[], float], tries: int = 30) -> float:
    """Return the highest rate per second over `tries` calls. `work` returns the amount it did."""

    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(tries))


def _bandwidth(backend: CpuBackend) -> float:
    """Return the bytes read per second by torch's sum or a one-row matmul, whichever is faster."""
    values = torch.ones(MEMORY_BYTES // backend.dtype.itemsize // 1024, 1024, dtype=backend.dtype)
    readers = values.view(torch.float32).sum, partial(backend.matrix(values), torch.ones(1, 1024))

    def read(reader: Callable[[], object]) -> float:
        reader()
        return MEMORY_BYTES

    return max(best_rate(partial(read, reader)) for reader in readers)
