"""Picks the backend. It never falls back to a slower one in silence."""

import torch

from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.models.spec import ModelSpec
from gpu_worker.engine.options import EngineOptions


def choose_backend(options: EngineOptions, spec: ModelSpec) -> Backend:
    if options.device not in ("auto", "cpu"):
        raise SetupError(f"--device {options.device} is not supported; use cpu")
    dtype = None if options.dtype == "auto" else getattr(torch, options.dtype)
    if options.backend == "reference":
        # torch's own bfloat16 is slow on CPUs that have no instructions for it.
        return ReferenceBackend(torch.device("cpu"), dtype or torch.float32)
    return _cpu_backend(spec, dtype or torch.bfloat16)


def _cpu_backend(spec: ModelSpec, dtype: torch.dtype) -> Backend:
    try:
        from gpu_worker.engine.backends.cpu import BLOCK, CpuBackend
    except ImportError as error:
        raise SetupError(
            f"The CPU kernels did not load ({error}); reinstall, or use --backend reference"
        ) from error
    for name in ("hidden_size", "intermediate_size", "head_dim"):
        if getattr(spec, name) % BLOCK:
            raise SetupError(
                f"The cpu backend needs a {name} that is a multiple of {BLOCK}; "
                "use --backend reference"
            )
    return CpuBackend(dtype)
