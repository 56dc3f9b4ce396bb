import os

import pytest

from gpu_worker.engine.hardware.machine import free_memory, usable_cores

HOST = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}
V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
# With cgroup v1, Docker mounts the container's cgroup as the root, but /proc/self/cgroup still
# gives the host's path.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 50\ntotal_inactive_file 150\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED = {"proc/self/cgroup": "0::/\n"}


@pytest.mark.parametrize(
    ("files", "memory", "cores"),
    [(V2, 500, 1), (V1, 500, 1), (UNLIMITED, 8000 * 1024, len(os.sched_getaffinity(0)))],
    ids=["v2", "v1", "unlimited"],
)
def test_a_container_sees_its_own_limits(tmp_path, files, memory, cores):
    for name, text in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (free_memory(tmp_path), usable_cores(tmp_path)) == (memory, cores)
