"""Starts a command's engines before anything else, so that they load while the service does.

This module imports little, since every import here delays the engines.
"""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_worker.runtime.delegation import import_transformers
from gpu_worker.runtime.engine_process import EngineProcess
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.runtime.placement import find_devices
from gpu_worker.runtime.upstream.source import AnySource
from headrace.inference_options import InferenceOptions


@contextlib.contextmanager
def start_engines(
    sources: Sequence[AnySource], inference: InferenceOptions, *, on_every_device: bool = True
) -> Iterator[list[EngineProcess]]:
    """Yield an engine for each local model on each device. The models share a GPU equally.

    With `--max-loaded`, only the first models get an engine now.
    """
    inference.check_efforts([source.name for source in sources])
    local = [source for source in sources if isinstance(source, ModelSource)]
    options, engines = inference.engine_options(), list[EngineProcess]()
    # The imports that follow make many objects and little garbage. `Process` ends this pause.
    gc.disable()
    # NumPy's matmul threads, which get no work here, would each spin for 0.1 s once it is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        if local:
            first = local[: inference.max_loaded]
            share = options.gpu_memory_fraction / len(first)
            for device in find_devices(local, options) if on_every_device else [options.device]:
                on_device = replace(options, device=device, gpu_memory_fraction=share)
                engines += (EngineProcess(source, on_device) for source in first)
            # The engines soon ask this process to read their configs.
            import_transformers()
        yield engines
    finally:
        gc.enable()
        # The interpreter would wait for an engine whose worker never ran, and so never stopped it.
        for engine in engines:
            engine.kill()
