"""Runs the GPU engine on torch's meta device, whose tensors have shapes and no values.

All of the host's work is real, and none of the device's is done.
"""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.runtime.interpreter
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.random_weights import RandomWeights
from gpu_worker.engine import loading
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.executor import cuda_graphs, sampler_output
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.options import EngineOptions, StepLimits

META = torch.device("meta")
H100_MULTIPROCESSORS = 132
# On a GPU, each of these makes the host wait for all queued work. Any other use of a tensor's
# values, such as `nonzero`, raises an error on the meta device.
SYNCS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "equal", "cpu"}
ALLOCATIONS = ("aten.empty", "aten.new_empty", "aten._unsafe_view")


@dataclass
class DeviceWork:
    launches: Counter[str] = field(default_factory=Counter)
    syncs: int = 0
    # This is the time that torch took to work out the shapes of its results, in Python.
    seconds: float = 0


class MetaCalls(TorchFunctionMode):
    """Counts syncs, and times the calls of torch that involve the device."""

    def __init__(self, work: DeviceWork) -> None:
        self._work = work

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, is_meta = time.perf_counter(), bool(args) and getattr(args[0], "is_meta", False)
        if is_meta and func.__name__ in SYNCS:
            self._work.syncs += 1
            args = [torch.zeros_like(a, device="cpu") if isinstance(a, Tensor) else a for a in args]
        result = func(*args, **kwargs or {})
        if is_meta or getattr(result, "is_meta", False):
            self._work.seconds += time.perf_counter() - start
        return result


class LaunchCounter(TorchDispatchMode):
    """Counts torch's operations that would launch a kernel or a copy."""

    def __init__(self, work: DeviceWork) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work = work

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple | list) and result else result
        is_view = func.is_view and any(getattr(each, "is_meta", False) for each in args[:1])
        if getattr(first, "is_meta", False) and not (is_view or str(func).startswith(ALLOCATIONS)):
            self._work.launches[str(func)] += 1
        return result


@contextlib.contextmanager
def pretending(vocab_size: int) -> Iterator[DeviceWork]:
    """Count kernels and graphs instead of running them, and make up the sampled tokens."""
    work, tokens = DeviceWork(), random.Random(0).choices(range(vocab_size), k=2**16)
    starts = random.Random(0)

    def launch(kernel: Any, *_: object, **__: object) -> None:
        work.launches[kernel.fn.__name__] += 1

    def capture(*_: object) -> Callable[[], None]:
        return lambda: work.launches.update(["graph"])

    class MadeUpDownload:
        def __init__(self, tensor: Tensor) -> None:
            work.launches["download"] += 1
            self._count = len(tensor)

        def wait(self) -> list[int]:
            return tokens[(start := starts.randrange(2**15)) : start + self._count]

    # `host_time --against` also runs this on releases in which the class had its earlier name.
    graphs = getattr(cuda_graphs, "StepGraphs", None) or vars(cuda_graphs)["DecodeGraphs"]
    with (
        patch.object(triton.JITFunction, "run", launch),
        patch.object(triton.runtime.interpreter.InterpretedFunction, "run", launch),
        patch.object(graphs, "_capture", capture),
        patch.object(sampler_output, "Download", MadeUpDownload),
        MetaCalls(work),
    ):
        yield work


def meta_engine(spec: ModelSpec, options: EngineOptions, limits: StepLimits) -> Engine:
    """Build an engine as for an H100, with a KV cache for every slot. Call it in `pretending`."""
    # host_time also runs this on older engines, which know of no cards and fewer options.
    kv_dtype = [torch.int8] if getattr(options, "kv_dtype", None) == "int8" else []
    backend = TritonBackend(META, torch.bfloat16, *kv_dtype)
    if hasattr(backend, "card"):
        backend.card = backend.card._replace(
            capability=(9, 0), multiprocessors=H100_MULTIPROCESSORS
        )
    scheme: list[Any] = [options.quantize] if options.quantize != "none" else []
    model = Decoder(spec, RandomWeights(META), backend, spec.max_context, *scheme)
    pages = 2**22 // backend.page_size

    def size_cache(*_: Any, **__: Any) -> Any:
        from gpu_worker.engine.executor.memory_profile import CacheSize

        return CacheSize(pages, 0)

    # A checkout that `--against` names may have either of each pair.
    with (
        patch.object(loading, "size_cache", size_cache, create=True),
        patch.object(loading, "count_pages", lambda *_: pages, create=True),
        patch.object(loading, "CPU_LIMITS", limits, create=True),
        patch.dict(getattr(loading, "DEFAULT_LIMITS", {}), meta=limits),
    ):
        return loading.build_engine(model, options)
