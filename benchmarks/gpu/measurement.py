"""Measures elapsed time, GPU utilization, and a device's peak bandwidth and matmul rate."""

import contextlib
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

POLL_MS = 100
# This many initial utilization readings are dropped. The driver averages over up to one second, so
# they include time from before the measurement began.
LAGGING_POLLS = 10


@dataclass(frozen=True)
class PeakRates:
    name: str
    bytes_per_second: float
    flops: float


@dataclass
class Measurement:
    seconds: float = 0.0
    utilization: float | None = None  # This is the share of the time that the GPU was busy.


def measure_peak_rates(device: torch.device, size: int) -> PeakRates:
    """Time a large copy and a large matmul. These achievable rates are below the data sheet's."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    source = matrix.repeat(8, 1)
    target = torch.empty_like(source)
    return PeakRates(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        2 * source.nbytes / _best_seconds(device, lambda: target.copy_(source)),
        2 * size**3 / _best_seconds(device, lambda: matrix @ matrix.T),
    )


def synchronized_time(device: torch.device) -> float:
    """Wait for the device's queued work to finish, and return the time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[Measurement]:
    measurement = Measurement()
    can_watch = device.type == "cuda" and shutil.which("nvidia-smi")
    with _polling_utilization(device, measurement) if can_watch else contextlib.nullcontext():
        start = synchronized_time(device)
        yield measurement
        measurement.seconds = synchronized_time(device) - start


def mean_utilization(polls: str) -> float | None:
    percentages = [int(word) for word in polls.split() if word.isdigit()][LAGGING_POLLS:]
    return statistics.mean(percentages) / 100 if percentages else None


@contextlib.contextmanager
def _polling_utilization(device: torch.device, measurement: Measurement) -> Iterator[None]:
    """Poll `nvidia-smi` while the block runs, and store the GPU's mean utilization.

    CUDA events around a step would not do, because they count the gaps between kernels as work.
    """
    command = [
        "nvidia-smi",
        f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        f"--loop-ms={POLL_MS}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as poller:
        try:
            yield
        finally:
            poller.terminate()
        measurement.utilization = mean_utilization(poller.communicate()[0])


def _best_seconds(device: torch.device, work: Callable[[], object], repeats: int = 10) -> float:
    def seconds() -> float:
        start = synchronized_time(device)
        for _ in range(repeats):
            work()
        return (synchronized_time(device) - start) / repeats

    return min(seconds() for _ in range(5))
