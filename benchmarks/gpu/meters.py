"""Measures time, how busy a GPU is, and the most that it can do."""

import contextlib
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

POLL_MS = 100
LAGGING_POLLS = 10  # the driver averages over as much as the last second


@dataclass(frozen=True)
class Limits:
    name: str
    bytes_per_second: float
    flops: float


@dataclass
class Reading:
    seconds: float = 0.0
    busy: float | None = None  # the share of the time in which a kernel ran


def measure_limits(device: torch.device, size: int) -> Limits:
    """The best rates of a large copy and of a large product, which are below the data sheet's."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    source = matrix.repeat(8, 1)
    target = torch.empty_like(source)
    return Limits(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        2 * source.nbytes / _best_seconds(device, lambda: target.copy_(source)),
        2 * size**3 / _best_seconds(device, lambda: matrix @ matrix.T),
    )


def now(device: torch.device) -> float:
    """Once all that is queued has ended."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[Reading]:
    reading = Reading()
    can_watch = device.type == "cuda" and shutil.which("nvidia-smi")
    with _watching(device, reading) if can_watch else contextlib.nullcontext():
        start = now(device)
        yield reading
        reading.seconds = now(device) - start


def busy_share(polls: str) -> float | None:
    percentages = [int(word) for word in polls.split() if word.isdigit()][LAGGING_POLLS:]
    return statistics.mean(percentages) / 100 if percentages else None


@contextlib.contextmanager
def _watching(device: torch.device, reading: Reading) -> Iterator[None]:
    """The driver's count. Events around a step would count the gaps between its kernels as work."""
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
        reading.busy = busy_share(poller.communicate()[0])


def _best_seconds(device: torch.device, work: Callable[[], object], repeats: int = 10) -> float:
    def seconds() -> float:
        start = now(device)
        for _ in range(repeats):
            work()
        return (now(device) - start) / repeats

    return min(seconds() for _ in range(5))
