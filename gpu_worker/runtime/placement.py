"""Finds the devices that each get a worker: every GPU, or every NUMA node of a CPU."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.numa import nodes_for_workers
from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime.engine_process import init_child_process
from gpu_worker.runtime.model_source import ModelSource


def find_devices(sources: Sequence[ModelSource], options: EngineOptions) -> list[str]:
    """Return a `--device` for each worker that each of the models should have."""
    may_have_gpus = options.device in ("auto", "cuda") and machine.has_gpu_driver()
    if not (may_have_gpus or _may_divide_cpu(options)):
        return [options.device]
    # The answer needs torch, which takes seconds to import and is kept out of this process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), init_child_process) as child:
        return child.submit(list_devices, sources, options).result()


def list_devices(sources: Sequence[ModelSource], options: EngineOptions) -> list[str]:
    from gpu_worker.engine.fit import host_bytes
    from gpu_worker.engine.hardware.devices import devices_for
    from gpu_worker.engine.loading import read_model

    devices = list(map(str, devices_for(options)))
    if devices != ["cpu"]:
        return devices
    whole = options.device if options.device.startswith("cpu") else "cpu"
    if not _may_divide_cpu(options):
        return [whole]
    try:
        drafts = (
            [ModelSource.parse(options.draft_model)] * len(sources) if options.draft_model else []
        )
        specs = [read_model(source.fetch_config(), options) for source in (*sources, *drafts)]
    except Exception:
        return [whole]  # The engine will meet the same fault, and explain it.
    needed = sum(host_bytes(spec, options) for spec in specs)
    return [node.device for node in nodes_for_workers(needed)] or [whole]


def _may_divide_cpu(options: EngineOptions) -> bool:
    is_open = options.device in ("auto", "cpu") and options.tensor_parallel == 1
    return is_open and bool(nodes_for_workers())
