"""A pytest plugin for `make sanitize` that loads the kernels built with AddressSanitizer."""

import importlib.util
import sys
from pathlib import Path

import torch

from gpu_worker.engine.backends import host_memory

NAME = "gpu_worker.engine.backends._cpu_kernels"

(library,) = Path("build/sanitized").rglob("_cpu_kernels*.so")
sys.modules[NAME] = importlib.util.module_from_spec(
    spec := importlib.util.spec_from_file_location(NAME, library)
)
spec.loader.exec_module(sys.modules[NAME])

# AddressSanitizer checks memory from malloc but not from mmap, so allocate everything with malloc.
host_memory.ARENA_BYTES = 0
host_memory.lazy_zeros = lambda shape, dtype: torch.zeros(shape, dtype=dtype)
