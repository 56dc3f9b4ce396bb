"""Selects and builds the backend (the set of kernels) that runs a model on a device.

With `--backend auto`, a GPU backend that cannot run is logged and the next one is tried, on the
same GPU. The last resort is the reference backend, never the CPU.
"""

import logging
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.self_check import KernelUses, require_agreement
from gpu_worker.engine.config.spec import AdaptedSpec, AnySpec, ModelSpec, generates
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.devices import why_no_gpu
from gpu_worker.engine.options import EngineOptions, Quantization

log = logging.getLogger(__name__)

AMPERE = (8, 0)
FLASH_PREFILL = "triton with flash-attn"

BackendClass = Callable[[torch.device, torch.dtype, torch.dtype | None], Backend]


class DeviceFault(SetupError):
    """A kernel faulted the GPU. The process cannot use that GPU again, so no fallback is tried."""


class Target(NamedTuple):
    """The device and dtypes that a backend is built for."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype | None = None  # None means `dtype`.


def require_compatible(options: EngineOptions) -> None:
    if options.backend == "flash" and options.kv_dtype == "int8":
        raise SetupError("The flash backend cannot read an 8-bit KV cache; use --backend auto")


def select_backend(
    device: torch.device, options: EngineOptions, spec: AnySpec, uses: KernelUses | None = None
) -> Backend:
    """`uses` is for a model whose layers are not the engine's own, and says what they call."""
    kv_dtype = None
    if options.kv_dtype == "int8" and generates(spec):
        require_compatible(options)
        kv_dtype = torch.int8
        if isinstance(spec, ModelSpec) and spec.family.has_qkv_bias:
            log.warning(
                "Models of this family add large biases to their keys, which an 8-bit KV cache "
                "rounds badly. Compare some answers with those of --kv-dtype auto."
            )
    target = Target(device, select_dtype(device, options), kv_dtype)
    if _is_before_ampere(device):
        log.warning(
            "%s is older than Ampere (sm_80). Triton does not support it, so the tuned kernels may "
            "be slow or fail their check, and it runs in float16, which some models overflow.",
            device,
        )
    if options.backend == "reference":
        return ReferenceBackend(*target)
    if options.backend == "cpu" or (options.backend == "auto" and device.type == "cpu"):
        return _build_cpu_backend(target, spec, is_dtype_auto=options.dtype == "auto")
    if isinstance(spec, AdaptedSpec) and uses:
        return _best_adapter_backend(target, options, spec, uses)
    if not isinstance(spec, ModelSpec):
        # An encoder uses only a backend's matmuls, and the reference backend runs those in cuBLAS.
        return ReferenceBackend(*target)
    if options.backend in GPU_BACKENDS:
        try:
            return _build_and_check(options.backend, target, spec, options.quantize)
        except DeviceFault:
            raise
        except SetupError as error:
            raise SetupError(f"{error}, or use --backend auto") from error
    return best_gpu_backend(target, spec, options.quantize)


def best_gpu_backend(target: Target, spec: ModelSpec, scheme: Quantization = "none") -> Backend:
    names = ["triton"]
    if find_spec("flash_attn") and not target.kv_dtype:
        names = [FLASH_PREFILL, "triton", "flash"]
    for name in names:
        try:
            return _build_and_check(name, target, spec, scheme)
        except DeviceFault:
            raise
        except SetupError as error:
            log.warning("%s. Taking the next backend.", error)
    log.warning("No tuned backend can run. The reference backend is many times slower.")
    return ReferenceBackend(*target)


def _best_adapter_backend(
    target: Target, options: EngineOptions, spec: AdaptedSpec, uses: KernelUses
) -> Backend:
    """flash-attn has no sinks, and the adapter's heads vary, so only Triton's kernels are tried."""
    if options.backend == "flash":
        raise SetupError(f"The flash backend cannot run {spec.architecture}; use --backend auto")
    try:
        return _build_and_check("triton", target, uses.stand_in(spec), options.quantize, uses)
    except SetupError as error:
        if options.backend == "triton" or isinstance(error, DeviceFault):
            raise
        log.warning("%s. Taking the reference backend, which is many times slower.", error)
    return ReferenceBackend(*target)


def _is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < AMPERE


def select_dtype(device: torch.device, options: EngineOptions) -> torch.dtype:
    if _is_before_ampere(device):
        if options.dtype == "bfloat16":
            raise SetupError(f"{device} is too old for bfloat16; use --dtype float16")
        default = torch.float16
    elif device.type == "cuda" or options.backend in ("auto", "cpu"):
        default = torch.bfloat16
    else:
        # The reference backend uses torch's matmuls, which are slow in bfloat16 on many CPUs.
        default = torch.float32
    return default if options.dtype == "auto" else getattr(torch, options.dtype)


def _build_and_check(
    name: str, target: Target, spec: ModelSpec, scheme: Quantization, uses: KernelUses | None = None
) -> Backend:
    try:
        backend = GPU_BACKENDS[name](target, spec)(*target)
        require_agreement(backend, spec, scheme, uses=uses)
    except SetupError as error:
        raise SetupError(f"The {name} backend {error}") from error
    except torch.OutOfMemoryError:
        raise
    except torch.AcceleratorError as error:
        other = "reference" if name == "triton" else "triton"
        cause = str(error).partition("\n")[0]
        raise DeviceFault(
            f"The {name} backend faulted the GPU ({cause}); try --backend {other}"
        ) from error
    except Exception as error:
        # Importing, compiling and launching kernels raise many unrelated types of error.
        raise SetupError(
            f"The {name} backend failed ({type(error).__name__}: {error}); "
            "check that it matches this torch and that a C compiler is installed"
        ) from error
    return backend


def _import_triton(target: Target, spec: ModelSpec) -> BackendClass:
    _require_triton(target.device, target.dtype)
    from gpu_worker.engine.backends.gpu.backend import TritonBackend

    return TritonBackend


def _import_flash(target: Target, spec: ModelSpec) -> BackendClass:
    _require_flash(target, spec)
    from gpu_worker.engine.backends.gpu.flash import FlashBackend

    return FlashBackend


def _import_flash_prefill(target: Target, spec: ModelSpec) -> BackendClass:
    _require_flash(target, spec)
    from gpu_worker.engine.backends.gpu.flash import FlashPrefillBackend

    return FlashPrefillBackend


def _require_flash(target: Target, spec: ModelSpec) -> None:
    _require_triton(target.device, target.dtype)
    if not find_spec("flash_attn"):
        raise SetupError("is not installed; run pip install --no-build-isolation flash-attn")
    if _is_before_ampere(target.device):
        raise SetupError("needs an Ampere GPU or a newer one; try --backend triton")
    if target.dtype == torch.float32:
        raise SetupError("cannot run float32; try --dtype bfloat16")
    if spec.head_dim % 8 or spec.head_dim > 256:
        raise SetupError(f"cannot run heads of size {spec.head_dim}; try --backend triton")


def _require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            cause = "drop --device cpu" if torch.cuda.device_count() else why_no_gpu()
            raise SetupError(f"needs a GPU: {cause}")
        if dtype == torch.bfloat16:
            raise SetupError("cannot run bfloat16 in Triton's interpreter; try --dtype float16")
    if not find_spec("triton"):
        raise SetupError("needs Triton, which comes with torch's CUDA build; install that")


def _build_cpu_backend(target: Target, spec: AnySpec, *, is_dtype_auto: bool) -> Backend:
    device, dtype, kv_dtype = target
    if device.type != "cpu":
        raise SetupError(f"The cpu backend cannot run on {device}; use --backend auto")
    if dtype == torch.float16:
        raise SetupError("The cpu backend cannot run float16; use --dtype bfloat16")
    try:
        from gpu_worker.engine.backends.cpu.backend import CpuBackend, fastest_16_bit_dtype
        from gpu_worker.engine.backends.cpu.matrices import BLOCK
    except ImportError as error:
        raise SetupError(
            f"The CPU kernels did not load ({error}); reinstall, or use --backend reference"
        ) from error
    # The adapter pads its matrices, and only the engine's own layers have to fit the kernels.
    for name, width in () if isinstance(spec, AdaptedSpec) else spec.widths.items():
        if width % BLOCK:
            raise SetupError(
                f"The cpu backend needs a {name} that is a multiple of {BLOCK}; "
                "use --backend reference"
            )
    weight_dtype = fastest_16_bit_dtype() if is_dtype_auto else dtype
    backend = CpuBackend(dtype, weight_dtype=weight_dtype, kv_dtype=kv_dtype)
    if machine.has_amx():
        backend.use_torch_where_faster(spec.hidden_size + -spec.hidden_size % BLOCK)
    return backend


GPU_BACKENDS: dict[str, Callable[[Target, ModelSpec], BackendClass]] = {
    FLASH_PREFILL: _import_flash_prefill,
    "flash": _import_flash,
    "triton": _import_triton,
}
