"""Makes quantised checkpoints of a small model with their makers' own tools, on the CPU.

`python tests/support/make_quantized.py OUT_DIR [NAME...]` leaves OUT_DIR/NAME as the tool saved
it. OUT_DIR/NAME/dequantized is an ordinary float32 checkpoint of the same weights, which the
maker's code read back from the saved files, so it is an independent oracle for Headrace's loader.

`make build/quantized` installs the tools and runs this. ct-w4a16-actorder needs an older
llmcompressor than the rest, so it is made only when it is named.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

# The queue.py beside this script would hide the standard library's from torch.
with contextlib.suppress(ValueError):
    sys.path.remove(str(Path(__file__).resolve().parent))

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCS = Path(__file__).resolve().parents[2] / "docs"
PARAGRAPH = (
    "A water mill uses the flow of a river to turn a wheel. The water is led from the river "
    "along a narrow channel, and it falls on the wheel from above or pushes it from below. The "
    "wheel turns a shaft, and the shaft turns a pair of heavy stones that grind wheat into flour. "
    "For hundreds of years, almost every village had a mill of its own, and farmers brought their "
    "grain to it after the harvest. When steam engines became cheap, most of the mills were "
    "closed, but some of them have been restored and are now open to visitors in the summer."
)
# Four bits raise this small model's perplexity by about half, and misread bits by far more.
MAX_PERPLEXITY_RATIO = 2


def calibration(source, count=12, length=256):
    tokenizer = AutoTokenizer.from_pretrained(source)
    pages = [page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md"))]
    openings = tokenizer(pages, truncation=True, max_length=length).input_ids
    full = [ids for ids in openings if len(ids) == length]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in full[:count]]


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def stored_tensors(folder):
    """Widens 16-bit floats, because the makers' code multiplies in the dtype of the scales."""
    return {
        name: tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
        for shard in sorted(folder.glob("model*.safetensors"))
        for name, tensor in load_file(shard).items()
    }


def pop_module(tensors, module):
    names = [name for name in tensors if name.startswith(f"{module}.")]
    return {name.removeprefix(f"{module}."): tensors.pop(name) for name in names}


def modules_with(tensors, suffix):
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def make_with_llmcompressor(source, folder, scheme, act_order=False, **weights):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights = QuantizationArgs(**group.weights.model_dump() | weights)
    modifier = partial(GPTQModifier, actorder="group") if act_order else QuantizationModifier
    recipe = modifier(config_groups={"group_0": group}, ignore=["lm_head"])

    data = {}
    if act_order or (group.input_activations and not group.input_activations.dynamic):
        samples = calibration(source)
        data = {"dataset": Dataset.from_list(samples), "num_calibration_samples": len(samples)}

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(source)
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data)
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)


def read_compressed_tensors(folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config, tensors = stored_config(folder), stored_tensors(folder)
    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    for module in modules_with(tensors, ".weight_scale"):
        state = compressor.decompress(pop_module(tensors, module), scheme)
        tensors[f"{module}.weight"] = state["weight"]
    return tensors


def make_with_gptqmodel(source, folder, method, **settings):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization.config import AWQConfig, GPTQConfig, RTNConfig

    config_class = {"awq": AWQConfig, "gptq": GPTQConfig, "rtn": RTNConfig}[method]
    config = config_class(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(source, config)
    if method == "awq":
        # AWQ's search for clipping ranges takes nearly a second a token on two cores.
        model.quantize(calibration(source, count=2, length=48), backend=BACKEND.AWQ_TORCH)
    else:
        samples = calibration(source) if method == "gptq" else None
        model.quantize(samples, backend=BACKEND.GPTQ_TORCH)
    model.save(str(folder))


def read_gptq(folder):
    from gptqmodel import BACKEND, GPTQModel

    # The tool's whole loader runs, so that it decides whether the stored zeros are off by one.
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH)
    tensors = stored_tensors(folder)
    for module in modules_with(tensors, ".qweight"):
        layer = loaded.model.get_submodule(module)
        # Loading may have rounded the scales from one 16-bit type to the other.
        layer.scales = pop_module(tensors, module)["scales"]
        tensors[f"{module}.weight"] = layer.dequantize_weight().T
    return tensors


def read_awq(folder):
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    config, tensors = stored_config(folder), stored_tensors(folder)
    for module in modules_with(tensors, ".qweight"):
        tensors[f"{module}.weight"] = dequantize_gemm(
            **pop_module(tensors, module), bits=config["bits"], group_size=config["group_size"]
        ).T
    return tensors


def make_with_auto_round(source, folder, export, **settings):
    from auto_round import AutoRound

    tool = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    # The tool picks the name of a folder inside the one that it is given.
    _, saved = tool.quantize_and_save("saved", format=export)
    shutil.move(saved, folder)


def read_auto_round(folder):
    loaded = AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", quantization_config=AutoRoundConfig(backend="torch")
    )
    tensors = stored_tensors(folder)
    for module in modules_with(tensors, ".qweight"):
        layer = loaded.get_submodule(module)
        layer.scales = pop_module(tensors, module)["scales"]
        # The layer only dequantises inside its forward pass, where the identity gives the weights.
        tensors[f"{module}.weight"] = layer(torch.eye(layer.infeatures)).T
    return tensors


def read_fp8_blocks(folder):
    # auto-round's reader rounds to bfloat16, and that of transformers refuses ragged blocks.
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    reader = FP8BlockDequantizer.from_pretrained(
        folder, weight_block_size=stored_config(folder)["weight_block_size"], dtype=torch.float32
    )
    return reader.validate(stored_tensors(folder))


def by_llmcompressor(scheme, **settings):
    return partial(make_with_llmcompressor, scheme=scheme, **settings), read_compressed_tensors


def by_gptqmodel(method, **settings):
    read = read_awq if method == "awq" else read_gptq
    return partial(make_with_gptqmodel, method=method, **settings), read


def by_auto_round(export, **settings):
    read = read_fp8_blocks if export == "fp8" else read_auto_round
    return partial(make_with_auto_round, export=export, **settings), read


CHECKPOINTS = {
    "ct-w4a16": by_llmcompressor("W4A16", group_size=64),
    "ct-w4a16-asym": by_llmcompressor("W4A16_ASYM", group_size=32),
    "ct-w4a16-actorder": by_llmcompressor("W4A16", act_order=True, group_size=64),
    "ct-w8a16": by_llmcompressor("W8A16", strategy="channel", group_size=None),
    "ct-w8a8": by_llmcompressor("W8A8"),
    "ct-fp8": by_llmcompressor("FP8_DYNAMIC"),
    "ct-fp8-static": by_llmcompressor("FP8"),
    "ct-fp8-block": by_llmcompressor("FP8_BLOCK"),
    "gptq": by_gptqmodel("gptq", bits=4, group_size=128, desc_act=False),
    "gptq-actorder": by_gptqmodel("gptq", bits=4, group_size=64, sym=False, desc_act=True),
    "gptq-8bit": by_gptqmodel("rtn", bits=8, group_size=64),
    "awq": by_gptqmodel("awq", bits=4, group_size=64, sym=False),
    "fp8-block": by_auto_round("fp8", scheme="FP8_BLOCK"),
    # The tool pads ragged groups of 128 as it saves them, and then cannot load them itself.
    "auto-round": by_auto_round("auto_round", scheme="W4A16", group_size=64),
}
DEFAULT_NAMES = [name for name in CHECKPOINTS if name != "ct-w4a16-actorder"]


def perplexity(model, tokenizer):
    ids = tokenizer(PARAGRAPH, return_tensors="pt").input_ids
    with torch.no_grad():
        return model(ids, labels=ids).loss.exp().item()


def make(name, source, folder):
    torch.manual_seed(0)
    CHECKPOINTS[name][0](source, folder)


def dequantize(name, source, folder):
    with torch.no_grad():
        tensors = CHECKPOINTS[name][1](folder)
    if narrow := [key for key, tensor in tensors.items() if tensor.dtype != torch.float32]:
        sys.exit(f"{name}: {narrow[0]} was not dequantised in float32")

    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    # The tied head is not stored, and a strict load must still account for every other tensor.
    model.load_state_dict({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors)

    tokenizer = AutoTokenizer.from_pretrained(source)
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    before, after = perplexity(original, tokenizer), perplexity(model, tokenizer)
    print(f"{name}: perplexity {after:.2f}, against {before:.2f} for the original")
    if not after < MAX_PERPLEXITY_RATIO * before:
        sys.exit(f"{name}: the dequantised model is too far from the original")

    # This folder marks the checkpoint as complete, so it appears only once it is whole.
    unfinished = folder / "dequantized.partial"
    model.save_pretrained(unfinished)
    tokenizer.save_pretrained(unfinished)
    unfinished.rename(folder / "dequantized")


def run_apart(step, *arguments):
    """Gives a step its own process and folder, as the tools patch transformers and leave logs."""
    process = multiprocessing.get_context("spawn").Process(target=step, args=arguments)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        process.start()
        process.join()
    return process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(CHECKPOINTS))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CHECKPOINTS]:
        parser.error(f"unknown checkpoints: {', '.join(unknown)}")

    # Compiling the tools' kernels takes longer than running them once.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # gptqmodel needs two workers, but by default it starts only one on two cores.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    arguments.out_dir.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in arguments.names or DEFAULT_NAMES:
        folder = arguments.out_dir.resolve() / name
        if (folder / "dequantized").is_dir():
            print(f"{name}: already complete", flush=True)
            continue
        source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        shutil.rmtree(folder, ignore_errors=True)
        started = time.monotonic()
        if all(run_apart(step, name, source, folder) for step in (make, dequantize)):
            print(f"{name}: made in {time.monotonic() - started:.0f} s", flush=True)
        else:
            failed.append(name)
    if failed:
        sys.exit(f"Could not make: {', '.join(failed)}")


if __name__ == "__main__":
    main()
