"""Reads the `quantization_config` of a checkpoint, and refuses what the engine cannot load."""

from collections.abc import Callable
from typing import Any

from gpu_worker.engine.config.settings import Settings, require
from gpu_worker.engine.config.spec import Packing, QuantizationSpec
from gpu_worker.engine.errors import SetupError

MIN_GROUP = 16  # The kernels change scale at most once in this many columns.
MXFP4_GROUP = 32
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
STATUSES = ("compressed", "frozen")  # Early versions wrote "frozen" for compressed weights too.
AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_awq": "awq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
}


def read_quantization(config: Any) -> QuantizationSpec | None:
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    try:
        require("quant_method", method or "unnamed", READERS)
        spec = READERS[str(method)]({k: v for k, v in settings.items() if v is not None})
        for _, size in spec.blocks:
            if not isinstance(size, int) or size <= 0 or size % MIN_GROUP:
                raise SetupError(
                    f"The model's group size is {size!r}; supported: multiples of {MIN_GROUP}"
                )
        # A checkpoint that has scales only for its KV cache is a 16-bit one to this engine.
        return spec if spec.bits < 16 else None
    except KeyError as error:
        raise SetupError(f"The model's quantization_config has no {error.args[0]}") from error
    except SetupError as error:
        raise SetupError(
            f"{error}. Choose another quantised version of the model, or its 16-bit weights with "
            "--quantize if memory is short"
        ) from error


def _compressed_tensors(settings: Settings) -> QuantizationSpec:
    # A transform rotates the activations at run time, and the weights are meaningless without it.
    require("transform_config", "set" if settings.get("transform_config") else None, (None,))
    require("quantization_status", settings.get("quantization_status", "compressed"), STATUSES)
    sparsity = settings.get("sparsity_config", {}).get("format") or "dense"
    require("sparsity format", sparsity, ("dense",))
    for name, group in (named := settings.get("config_groups", {})).items():
        if not isinstance(group, dict):
            raise SetupError(f"The model's config_groups names {name}, and does not describe it")
    groups = [group for group in named.values() if group.get("weights")]
    bits, blocks = [], set()
    for group in groups:
        weights, stored_as = group["weights"], group.get("format") or settings["format"]
        require("quantisation format", stored_as, COMPRESSED_FORMATS)
        require(
            "type of weight", f"{weights['type']}{weights['num_bits']}", ("int4", "int8", "float8")
        )
        require(
            "quantisation strategy", weights["strategy"], ("tensor", "channel", "group", "block")
        )
        bits.append(weights["num_bits"] if stored_as == "pack-quantized" else 8)
        if weights["strategy"] == "block":
            rows, columns = weights["block_structure"]
            blocks.add((rows, columns))
        elif weights["strategy"] == "group":
            blocks.add((1, weights["group_size"]))
    inputs = [(group.get("input_activations") or {}).get("num_bits") for group in groups]
    return QuantizationSpec(
        packing="compressed-tensors",
        bits=min(bits, default=16),
        blocks=frozenset(blocks),
        rounds_activations=all(each == 8 for each in inputs),
    )


def _fp8(settings: Settings) -> QuantizationSpec:
    require("FP8 format", settings.get("fmt", "e4m3"), ("e4m3",))
    require("expert_dtype", settings.get("expert_dtype", "fp8"), ("fp8",))
    # GPTQModel writes this, and then divides by the scales that all other tools multiply by.
    require("weight_scale_semantics", settings.get("weight_scale_semantics"), (None,))
    block = settings.get("weight_block_size")
    return QuantizationSpec(
        packing="compressed-tensors",  # Unpacked weights are stored alike in both.
        bits=8,
        blocks=frozenset([(block[0], block[1])] if block else []),
        rounds_activations=True,
    )


def _mxfp4(settings: Settings) -> QuantizationSpec:
    return QuantizationSpec(packing="mxfp4", bits=4, blocks=frozenset([(1, MXFP4_GROUP)]))


def _gptq(settings: Settings) -> QuantizationSpec:
    version = settings.get("format") or settings.get("checkpoint_format") or "gptq"
    require("checkpoint_format", version, ("gptq", "gptq_v2"))
    require("is_marlin_format", settings.get("is_marlin_format", False), (False,))
    return _packed_in_words(settings, "gptq" if version == "gptq" else "gptq_v2", (4, 8))


def _awq(settings: Settings) -> QuantizationSpec:
    version = settings.get("version") or settings.get("format") or "gemm"
    require("AWQ version", version.lower(), ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise SetupError("The model is in llm-awq's layout; supported: AutoAWQ's")
    return _packed_in_words(settings, "awq", (4,))


def _auto_round(settings: Settings) -> QuantizationSpec:
    require("data_type", settings.get("data_type", "int"), ("int",))
    require("packing_format", layout := settings["packing_format"], AUTO_ROUND_PACKINGS)
    overrides = {
        n: own for n, own in settings.get("extra_config", {}).items() if own.get("bits") != 16
    }
    if (packing := AUTO_ROUND_PACKINGS[layout]) == "gptq":
        # A zero point of 0 cannot be stored in this layout, and tools differ in what they write.
        for own in (settings, *overrides.values()):
            require("sym", own.get("sym", True), (True,))
    return _packed_in_words(
        settings | {"dynamic": overrides}, packing, (4,) if packing == "awq" else (4, 8)
    )


def _packed_in_words(
    settings: Settings, packing: Packing, widths: tuple[int, ...]
) -> QuantizationSpec:
    require("pack_dtype", settings.get("pack_dtype", "int32"), ("int32",))
    for name in ("rotation", "rotation_config", "spinquant_config", "adapter"):
        require(name, "set" if settings.get(name) else None, (None,))
    # `dynamic` gives some modules other settings.
    variants = [settings, *(settings | (own or {}) for own in settings.get("dynamic", {}).values())]
    for variant in variants:
        require("number of bits", variant["bits"], widths)
    sizes = {variant["group_size"] for variant in variants} - {-1}
    return QuantizationSpec(
        packing=packing, bits=settings["bits"], blocks=frozenset((1, size) for size in sizes)
    )


READERS: dict[str, Callable[[Settings], QuantizationSpec]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
