"""The machine's NUMA nodes. Each is a set of cores, with the memory that they reach fastest.

`--device cpu:N` pins an engine to the cores of node N. Linux puts a page on the node that first
writes it, and an engine writes all of its weights and KV cache itself, so they stay on that node.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware import machine

# The nodes get a worker each only if the weights take at most this share of each node's memory.
MAX_WEIGHTS_SHARE = 0.6


@dataclass(frozen=True)
class NumaNode:
    device: str
    cores: frozenset[int]  # These are only the cores that this process may use.
    free_memory: int


def numa_nodes(root: Path = Path("/")) -> list[NumaNode]:
    """Return the nodes on which this process may run."""
    allowed, nodes = os.sched_getaffinity(0), []
    for index, folder in _node_folders(root):
        if cores := _read_cores(folder / "cpulist") & allowed:
            # The file cache counts as free, because Linux reclaims it on demand.
            pattern = r"(?:MemFree|Active\(file\)|Inactive\(file\)): +([0-9]+) kB"
            kibibytes = re.findall(pattern, (folder / "meminfo").read_text())
            nodes.append(NumaNode(f"cpu:{index}", cores, 1024 * sum(map(int, kibibytes))))
    return nodes


def node_of(device: str, root: Path = Path("/")) -> NumaNode | None:
    """Return the node that a `--device` names, or None if it is not of the form cpu:N."""
    if not device.startswith("cpu:"):
        return None
    nodes = {node.device: node for node in numa_nodes(root)}
    if device not in nodes:
        raise SetupError(f"There is no --device {device}; try {', '.join([*nodes, 'cpu'])}")
    return nodes[device]


def pin_to(device: str, root: Path = Path("/")) -> None:
    """Keep this thread, and those that it starts later, on the device's node if it has one."""
    if node := node_of(device, root):
        os.sched_setaffinity(0, node.cores)


def free_memory_on(device: str, root: Path = Path("/")) -> int:
    node, free = node_of(device, root), machine.free_memory(root)
    return min(node.free_memory, free) if node else free


def fair_share_of_memory(device: str, root: Path = Path("/")) -> int:
    """Return the free memory of a device, allowing for a container's limit that all nodes share."""
    nodes = len(_node_folders(root)) if node_of(device, root) else 1
    return min(free_memory_on(device, root), machine.free_memory(root) // nodes)


def nodes_for_workers(needed_bytes: int = 0, root: Path = Path("/")) -> list[NumaNode]:
    """Return the nodes to run a worker on each of, or none if one worker should span them all.

    Each worker has its own copy of the weights, which take `needed_bytes`.
    """
    if len(nodes := numa_nodes(root)) < 2:
        return []
    sizes = [len(node.cores) for node in nodes]
    free = min(fair_share_of_memory(node.device, root) for node in nodes)
    # A worker with few cores would claim as many jobs as the others, and finish them much later.
    is_balanced = 2 * min(sizes) >= max(sizes)
    # Under a container's CPU quota, the workers together would run more threads than it allows.
    has_quota = machine.usable_cores(root) < sum(sizes)
    fits = needed_bytes < MAX_WEIGHTS_SHARE * free
    return nodes if is_balanced and fits and not has_quota else []


def _node_folders(root: Path) -> list[tuple[int, Path]]:
    """Return the number and the folder of each node that has cores. Some have only memory."""
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    with_cores = (each for each in folders if _read_cores(each / "cpulist"))
    return sorted((int(each.name.removeprefix("node")), each) for each in with_cores)


def _read_cores(file: Path) -> frozenset[int]:
    """Read a list such as `0-3,8,10-11`."""
    spans = re.findall(r"([0-9]+)(?:-([0-9]+))?", file.read_text())
    return frozenset(n for first, last in spans for n in range(int(first), int(last or first) + 1))
