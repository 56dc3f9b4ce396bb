"""The memory, cores and GPU driver available to this process, respecting container limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# Each entry names the limit file, the usage file, and the `memory.stat` keys that count reclaimable
# file cache. The first entry is for cgroup v2 and the second for v1.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes of host memory that this process can still use, within its cgroup limits."""
    free = _read_table(root / "proc/meminfo")["MemAvailable:"] * 1024
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, cache_keys in MEMORY_FILES:
            if limit := _read_numbers(group / limit_file):
                (usage,) = _read_numbers(group / usage_file)
                statistics = _read_table(group / "memory.stat")
                free = min(free, limit[0] - usage + sum(statistics[key] for key in cache_keys))
    return free


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _control_groups(root, "cpu"):
        files = (group / f"cpu.{name}" for name in ("max", "cfs_quota_us", "cfs_period_us"))
        match _read_numbers(*files):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def has_amx() -> bool:
    return "amx_bf16" in Path("/proc/cpuinfo").read_text()


def has_gpu_driver() -> bool:
    """Say whether torch might see a GPU: through NVIDIA's driver, Windows' (WSL) or AMD's."""
    return has_nvidia_driver() or any(Path("/dev", name).exists() for name in ("dxg", "kfd"))


def has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists()


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, since each may set a limit."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))


def _read_numbers(*files: Path) -> list[int]:
    """Return the integers in the files, skipping missing files and "no limit" (`max` or `-1`)."""
    words = (word for file in files if file.exists() for word in file.read_text().split())
    return [int(word) for word in words if word.isdigit()]


def _read_table(file: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, file.read_text().splitlines())}
