"""Checks, from a model's config alone, that it fits the machine. A refusal says what would fit."""

from dataclasses import replace

import torch

from gpu_worker.engine.backends.quantization import SENSITIVE_SCHEMES
from gpu_worker.engine.backends.registry import select_dtype
from gpu_worker.engine.config.spec import (
    AdaptedSpec,
    AnySpec,
    ModelSpec,
    QuantizationSpec,
    generates,
)
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor.memory_profile import GRAPH_RESERVE, MIB, GpuMemory
from gpu_worker.engine.hardware.devices import rank_devices
from gpu_worker.engine.hardware.numa import free_memory_on
from gpu_worker.engine.models.sharding import can_divide
from gpu_worker.engine.options import GPU_LIMITS, EngineOptions, Quantization, StepLimits

# These are the bits that a weight takes under each `--quantize`, with its share of the scales.
SCHEME_BITS = {"int8": 8, "w8a8": 8, "fp8": 8, "int4": 4.5}
GROUP_BITS = 24  # A group of a checkpoint's weights has a 16-bit scale, and an 8-bit zero point.
USUAL_4_BIT = QuantizationSpec(packing="awq", bits=4, blocks=frozenset([(1, 128)]))
# What is suggested must leave this share of the memory for activations and the KV cache.
SPARE_SHARE = 0.1


def require_fit(spec: AnySpec, options: EngineOptions) -> None:
    if spec.quantization and options.quantize != "none":
        raise SetupError("The model is quantised already, so leave out --quantize")
    if isinstance(spec, ModelSpec):
        _require_divisible(spec, options.tensor_parallel)
    elif isinstance(spec, AdaptedSpec) and options.tensor_parallel > 1:
        raise SetupError(
            f"--tensor-parallel is not supported for {spec.architecture}, which runs as "
            "transformers' code. To divide it among GPUs, use an upstream server (docs/upstream.md)"
        )
    devices = rank_devices(options)
    itemsize = select_dtype(devices[0], options).itemsize
    needed = weight_bytes(spec, options.quantize, itemsize)
    if devices[0].type == "cpu":
        free, detail = free_memory_on(options.device), ""
    else:
        memory, fraction = GpuMemory.of(devices[0]), options.gpu_memory_fraction
        # Asking another GPU what it has free would take some of its memory.
        others = [torch.cuda.get_device_properties(other).total_memory for other in devices[1:]]
        each = min([memory.available(fraction), *(int(n * fraction) for n in others)])
        free = len(devices) * max(0, each - _least_working_bytes(spec, options, memory.total))
        detail = (
            f" ({devices[0]} has {memory.total // MIB:,} MiB, {memory.free // MIB:,} of them "
            f"unused, and --gpu-memory-fraction is {fraction:g})"
        )
    if needed > free:
        raise SetupError(
            f"The model needs {needed // MIB:,} MiB, and {free // MIB:,} MiB is free for it"
            f"{detail}. What would fit: {_what_fits(spec, options, itemsize, free)}"
        )
    left = (free - needed) // len(devices) // MIB
    if generates(spec) and (options.kv_cache_mb or 0) > left:
        raise SetupError(
            f"--kv-cache-mb needs {options.kv_cache_mb:,} MiB, and the model leaves at most "
            f"{left:,} MiB; lower it"
        )


def weight_bytes(spec: AnySpec, scheme: Quantization, itemsize: int) -> int:
    bits = SCHEME_BITS.get(scheme, 8 * itemsize)
    if stored := spec.quantization:
        bits = stored.bits + max((GROUP_BITS / columns for _, columns in stored.blocks), default=0)
    embeddings = spec.num_embedding_parameters
    layers = (spec.num_parameters - embeddings) * bits / 8
    return int(layers) + embeddings * (1 if SENSITIVE_SCHEMES[scheme] == "int8" else itemsize)


def host_bytes(spec: AnySpec, options: EngineOptions) -> int:
    """Return what an engine on a CPU needs for its weights, and for a KV cache of a given size."""
    itemsize = select_dtype(torch.device("cpu"), options).itemsize
    return weight_bytes(spec, options.quantize, itemsize) + (options.kv_cache_mb or 0) * MIB


def limits_for_gpu(spec: AnySpec, options: EngineOptions, card: int) -> StepLimits:
    """Return the limits of a step on GPUs that each have `card` bytes in all."""
    weights = weight_bytes(spec, options.quantize, 4 if options.dtype == "float32" else 2)
    spare = max(0, card * options.gpu_memory_fraction - weights / options.tensor_parallel)
    return options.step_limits(GPU_LIMITS[max(n for n in GPU_LIMITS if n * 2**30 <= spare)])


def _least_working_bytes(spec: AnySpec, options: EngineOptions, card: int) -> int:
    """Return a lower bound of what a GPU needs besides the weights and the KV cache."""
    if not generates(spec):
        return 0
    limits = limits_for_gpu(spec, options, card)
    # The logits and the counts for penalties each take 4 bytes for each token of the vocabulary.
    return 8 * limits.sampled_rows * spec.vocab_size + GRAPH_RESERVE * options.cuda_graphs


def _require_divisible(spec: ModelSpec, ranks: int) -> None:
    if not can_divide(spec, ranks):
        possible = (str(n) for n in range(1, spec.num_heads + 1) if can_divide(spec, n))
        raise SetupError(
            f"--tensor-parallel {ranks} does not divide the model, which has {spec.num_heads} "
            f"attention heads and {spec.num_kv_heads} KV heads; these do: {', '.join(possible)}"
        )


def _what_fits(spec: AnySpec, options: EngineOptions, itemsize: int, free: int) -> str:
    usable, ranks = free * (1 - SPARE_SHARE), options.tensor_parallel
    needed, choices = weight_bytes(spec, options.quantize, itemsize), []
    if not spec.quantization:
        schemes: tuple[Quantization, ...] = ("int8", "int4")
        if fitting := [s for s in schemes if weight_bytes(spec, s, itemsize) <= usable]:
            choices.append(f"--quantize {fitting[0]}")
    if isinstance(spec, ModelSpec):
        is_gpu = rank_devices(replace(options, tensor_parallel=1))[0].type == "cuda"
        most = spec.num_heads if is_gpu else ranks
        counts = [n for n in range(ranks, most + 1) if can_divide(spec, n)]
        smallest = weight_bytes(replace(spec, quantization=USUAL_4_BIT), "none", itemsize)
        fewest, fewest_in_4_bits = (
            next((n for n in counts if size / n <= usable / ranks), None)
            for size in (needed, smallest)
        )
        if not choices and fewest_in_4_bits not in (None, fewest):
            more = "" if fewest_in_4_bits == ranks else f" on {fewest_in_4_bits} such GPUs"
            choices.append(f"a 4-bit checkpoint of it (such as AWQ){more}")
        if fewest:
            choices.append(f"--tensor-parallel {fewest} on {fewest} such GPUs")
    parameters = spec.num_parameters * usable / needed
    size = (
        f"{parameters / 1e9:.1f} billion"
        if parameters >= 1e9
        else f"{parameters / 1e6:.0f} million"
    )
    return ", or ".join([*choices, f"a smaller model, of up to about {size} parameters"])
