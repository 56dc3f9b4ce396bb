"""Workers are placed on the NUMA nodes of a described machine, and pinned on this one."""

import os
from functools import partial

import pytest

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware import machine, numa
from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime import placement
from gpu_worker.runtime.model_source import ModelSource
from tests.support.api_client import chat

MIB = 2**20
# Node 2 has memory and no cores, as a CXL card has. Node 10 must not sort before node 3.
CORES = {0: "0-3,8-11", 2: "", 3: "4-7,12-15", 10: "16,18-22"}


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Return a function that describes a machine, whose nodes each have 100 MiB to spare."""

    def describe(allowed=range(23), quota="max"):
        files = {
            "proc/meminfo": "MemAvailable: 409600 kB\n",
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/cpu.max": f"{quota} 100000\n",
        }
        memory = {"MemTotal": 900, "MemFree": 70, "Active(file)": 10, "Inactive(file)": 20}
        for node, cores in CORES.items():
            files[f"sys/devices/system/node/node{node}/cpulist"] = f"{cores}\n"
            files[f"sys/devices/system/node/node{node}/meminfo"] = "".join(
                f"Node {node} {name}:  {size * 1024} kB\n" for name, size in memory.items()
            )
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        return tmp_path

    return describe


def test_a_node_has_the_cores_that_this_process_may_use(describe):
    assert numa.numa_nodes(describe(allowed=[3, 8, 17, 18])) == [
        numa.NumaNode("cpu:0", {3, 8}, 100 * MIB),
        numa.NumaNode("cpu:10", {18}, 100 * MIB),
    ]


@pytest.mark.parametrize(
    ("description", "needed", "expected"),
    [
        ({}, 50 * MIB, ["cpu:0", "cpu:3", "cpu:10"]),
        ({"allowed": range(8)}, 0, ["cpu:0", "cpu:3"]),
        ({"allowed": range(4)}, 0, []),
        ({"allowed": range(5)}, 0, []),
        ({"quota": 400_000}, 0, []),
        ({}, 70 * MIB, []),
    ],
    ids=["all", "a cpuset", "one node", "unequal nodes", "a quota", "a large model"],
)
def test_nodes_get_a_worker_each_only_where_that_helps(describe, description, needed, expected):
    nodes = numa.nodes_for_workers(needed, describe(**description))
    assert [node.device for node in nodes] == expected


@pytest.mark.parametrize(
    ("options", "models", "expected"),
    [
        ({}, 1, ["cpu:0", "cpu:3", "cpu:10"]),
        ({"kv_cache_mb": 40}, 1, ["cpu:0", "cpu:3", "cpu:10"]),
        ({"kv_cache_mb": 40}, 2, ["cpu"]),
        ({"tensor_parallel": 2}, 1, ["cpu"]),
    ],
)
def test_every_model_must_fit_every_node(
    describe, monkeypatch, tiny_model, options, models, expected
):
    described = partial(numa.nodes_for_workers, root=describe())
    monkeypatch.setattr(placement, "nodes_for_workers", described)
    sources = [ModelSource("tiny", str(tiny_model))] * models
    assert placement.list_devices(sources, EngineOptions(device="cpu", **options)) == expected


def test_an_engine_is_pinned_to_its_nodes_cores(describe, monkeypatch):
    root, pinned = describe(), []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: pinned.append(cores))
    for device in ("auto", "cpu", "cuda:3", "cpu:3"):
        numa.pin_to(device, root)
    assert pinned == [{4, 5, 6, 7, 12, 13, 14, 15}]
    with pytest.raises(SetupError, match="no --device cpu:2; try cpu:0, cpu:3, cpu:10, cpu"):
        numa.pin_to("cpu:2", root)


@pytest.mark.parametrize(("free", "share"), [(900, 100), (150, 50)])
def test_a_node_counts_on_its_own_memory_and_its_share_of_a_limit(
    describe, monkeypatch, free, share
):
    root = describe()
    monkeypatch.setattr(machine, "free_memory", lambda *_: free * MIB)
    assert numa.free_memory_on("cpu:3", root) == 100 * MIB
    assert numa.fair_share_of_memory("cpu:3", root) == share * MIB
    assert numa.fair_share_of_memory("cpu", root) == free * MIB


@pytest.mark.skipif(not numa.numa_nodes(), reason="this kernel describes no NUMA nodes")
def test_an_engine_on_a_node_answers_and_never_imports_transformers(headrace, tiny_model, tmp_path):
    node = numa.numa_nodes()[-1]
    options = ("--port", 0, "--model", tiny_model, "--data-dir", tmp_path)
    server = headrace("serve", *options, "--device", node.device)
    job = server.client().run(chat(max_tokens=9, choice=["yes", "no"]))
    assert job["result"]["choices"][0]["message"]["content"] in ("yes", "no")
    assert set(server.engine().cpu_affinity()) == node.cores
    libraries = " ".join(each.path for each in server.engine().memory_maps())
    assert "/torch/" in libraries
    assert "/tokenizers/" not in libraries
