"""Random quantised matrices, and tiny checkpoints that hold them in each format."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from gpu_worker.engine.backends.quantization import FP8, QuantizedWeight

GROUP = 32
INTEGERS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    "compressed": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": INTEGERS}},
    },
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}


def random_weight(
    width, depth, value_type, group_size, *, zeros=False, scattered=False, dtype=torch.float16
):
    """Return a matrix with values of about 0.15. A `group_size` of 0 means a scale for each row."""
    groups = torch.arange(depth) // (group_size or depth)
    shape, limit = (width, int(groups[-1]) + 1), 8 if value_type == "int4" else 128
    values = torch.randint(-limit, limit, (width, depth), dtype=torch.int8)
    if value_type == "fp8":
        # Every finite value occurs, from the subnormal ones to the largest.
        values[values & 127 == 127] = 0
    return QuantizedWeight(
        value_type,
        values,
        ((torch.rand(shape) + 0.5) / (4 * limit)).to(dtype),
        torch.randint(-limit, limit, shape, dtype=torch.int8) if zeros else None,
        groups[torch.randperm(depth)] if scattered else groups,
    )


def pack(values, order=range(8)):
    """Pack each row's signed 4-bit values into words, with value `order[n]` in half-byte n."""
    unsigned = F.pad(values.long() + 8, (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return (unsigned[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def stored_as(name, width, depth):
    """Return a random matrix, and its tensors in one of the formats of CONFIGS."""
    if name == "fp8":
        weight = random_weight(width, depth, "fp8", GROUP, dtype=torch.float32)
        blocks = weight.scales[::GROUP].clone()
        weight.scales.copy_(blocks.repeat_interleave(GROUP, 0)[:width])
        return weight, {"weight": weight.values.view(FP8), "weight_scale_inv": blocks}
    weight = random_weight(width, depth, "int4", GROUP, zeros=True)
    if name != "awq":
        # Matrices with the same input have the same order, as they do in real checkpoints.
        shuffled = torch.randperm(depth, generator=torch.Generator().manual_seed(0))
        weight.groups.copy_(weight.groups[shuffled])
    values, zeros, scales, groups = weight.values, weight.zeros, weight.scales, weight.groups.int()
    if name == "compressed":
        parts = pack(values), scales, pack(zeros.T).T, groups, torch.tensor([width, depth])
        suffixes = "packed", "scale", "zero_point", "g_idx", "shape"
        return weight, {f"weight_{s}": part for s, part in zip(suffixes, parts, strict=True)}
    if name == "gptq":
        parts = {"qweight": pack(values).T, "qzeros": pack(zeros.T) - 0x11111111, "g_idx": groups}
    else:
        order = 0, 2, 4, 6, 1, 3, 5, 7
        parts = {"qweight": pack(values.T, order), "qzeros": pack(zeros.T, order)}
    return weight, parts | {"scales": scales.T}


def save_quantized(dense_folder, folder, name):
    """Give a model random quantised layers, and write their values back to `dense_folder`."""
    torch.manual_seed(0)
    dense, stored = load_file(dense_folder / "model.safetensors"), {}
    for key, tensor in dense.items():
        if key.endswith("_proj.weight"):
            weight, parts = stored_as(name, *tensor.shape)
            dense[key] = weight.dequantize()
            stored |= {key.removesuffix("weight") + n: p.contiguous() for n, p in parts.items()}
        else:
            stored[key] = tensor
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(
        {k: v.clone() for k, v in dense.items()}, new := dense_folder / "new", {"format": "pt"}
    )
    new.replace(dense_folder / "model.safetensors")
    config = json.loads((dense_folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[name]}))
