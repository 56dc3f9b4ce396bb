"""Checks, from a model's config alone, that it fits the machine. A refusal says what would fit."""

from dataclasses import replace

import torch

from gpu_worker.engine.backends.registry import select_dtype
from gpu_worker.engine.config.spec import EncoderSpec, ModelSpec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor.memory_profile import MIB, GpuMemory
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.devices import rank_devices
from gpu_worker.engine.models.sharding import can_divide
from gpu_worker.engine.options import EngineOptions, Quantization

# These include the scales and zero points.
SCHEME_BITS = {"int8": 8, "w8a8": 8, "fp8": 8, "int4": 4.75}
# What is suggested must leave this share of the memory for activations and the KV cache.
SPARE_SHARE = 0.1


def require_fit(spec: ModelSpec | EncoderSpec, options: EngineOptions) -> None:
    if isinstance(spec, ModelSpec):
        if spec.quantization and options.quantize != "none":
            raise SetupError("The model is quantised already, so leave out --quantize")
        _require_divisible(spec, options.tensor_parallel)
    devices = rank_devices(options)
    itemsize = select_dtype(devices[0], options).itemsize
    needed = weight_bytes(spec, options.quantize, itemsize)
    if devices[0].type == "cpu":
        free, detail = machine.free_memory(), ""
    else:
        memory, fraction = GpuMemory.of(devices[0]), options.gpu_memory_fraction
        # Asking another GPU what it has free would take some of its memory.
        others = [torch.cuda.get_device_properties(each).total_memory for each in devices[1:]]
        free = len(devices) * min(
            [memory.available(fraction), *(int(n * fraction) for n in others)]
        )
        detail = (
            f" ({devices[0]} has {memory.total // MIB:,} MiB, {memory.free // MIB:,} of them "
            f"unused, and --gpu-memory-fraction is {fraction:g})"
        )
    if needed > free:
        raise SetupError(
            f"The model needs {needed // MIB:,} MiB, and {free // MIB:,} MiB is free for it"
            f"{detail}. What would fit: {_what_fits(spec, options, itemsize, free)}"
        )


def weight_bytes(spec: ModelSpec | EncoderSpec, scheme: Quantization, itemsize: int) -> int:
    bits = SCHEME_BITS.get(scheme, 8 * itemsize)
    if isinstance(spec, ModelSpec) and (stored := spec.quantization):
        bits = stored.bits + max((24 / columns for _, columns in stored.blocks), default=0)
    embeddings = spec.num_embedding_parameters
    layers = (spec.num_parameters - embeddings) * bits / 8
    return int(layers) + embeddings * (1 if scheme == "int8" else itemsize)


def _require_divisible(spec: ModelSpec, ranks: int) -> None:
    if not can_divide(spec, ranks):
        possible = (str(n) for n in range(1, spec.num_heads + 1) if can_divide(spec, n))
        raise SetupError(
            f"--tensor-parallel {ranks} does not divide the model, which has {spec.num_heads} "
            f"attention heads and {spec.num_kv_heads} KV heads; these do: {', '.join(possible)}"
        )


def _what_fits(
    spec: ModelSpec | EncoderSpec, options: EngineOptions, itemsize: int, free: int
) -> str:
    usable, ranks = free * (1 - SPARE_SHARE), options.tensor_parallel
    needed, choices = weight_bytes(spec, options.quantize, itemsize), []
    if not (isinstance(spec, ModelSpec) and spec.quantization):
        schemes: tuple[Quantization, ...] = ("int8", "int4")
        if fitting := [s for s in schemes if weight_bytes(spec, s, itemsize) <= usable]:
            choices.append(f"--quantize {fitting[0]}")
    if (
        isinstance(spec, ModelSpec)
        and rank_devices(replace(options, tensor_parallel=1))[0].type == "cuda"
    ):
        counts = range(ranks + 1, spec.num_heads + 1)
        if more := [n for n in counts if can_divide(spec, n) and needed / n <= usable / ranks]:
            choices.append(f"--tensor-parallel {more[0]} on {more[0]} such GPUs")
    parameters = spec.num_parameters * usable / needed
    size = (
        f"{parameters / 1e9:.1f} billion"
        if parameters >= 1e9
        else f"{parameters / 1e6:.0f} million"
    )
    return ", or ".join([*choices, f"a smaller model, of up to about {size} parameters"])
