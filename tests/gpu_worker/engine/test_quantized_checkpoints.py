"""Quantised checkpoints give the logits of their dequantised weights, or are refused by name.

The real checkpoints are made from SmolLM2 by their makers' tools, which also dequantise them.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.gpu.matmul import MatrixStack, TileShape
from gpu_worker.engine.backends.host_memory import Arena
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.loading import check_model, load_engine
from gpu_worker.engine.options import EngineOptions
from tests.support.engines import backend_named, load_model, long_except, next_logits
from tests.support.quantized import CONFIGS, INTEGERS, save_quantized
from tests.support.tiny_model import SMALL, WITH_EXPERTS, save_weights

PROMPT = list(range(3, 23))
FAMILIES = {
    "llama": {},
    "qwen 2": {"model_type": "qwen2"},
    "experts": WITH_EXPERTS,
    "phi": {"model_type": "phi3", "partial_rotary_factor": 0.5},
}
REAL_4_BIT = (
    "ct-w4a16",
    "ct-w4a16-asym",
    "ct-w4a16-actorder",
    "gptq",
    "gptq-actorder",
    "awq",
    "auto-round",
)
REAL_8_BIT = (
    "ct-w8a16",
    "ct-w8a8",
    "ct-fp8",
    "ct-fp8-static",
    "ct-fp8-block",
    "gptq-8bit",
    "fp8-block",
)


@torch.inference_mode()
def expected_logits(folder, prompt):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([prompt])).logits[:, -1]


def tiny_checkpoint(tmp_path, name, family="llama"):
    save_weights(tmp_path / "dense", **SMALL | FAMILIES[family])
    save_quantized(tmp_path / "dense", tmp_path, name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "family", "backend"),
    long_except(
        [
            *((name, "llama", "cpu") for name in CONFIGS),
            *(("gptq", family, "cpu") for family in list(FAMILIES)[1:]),
            ("awq", "experts", "triton"),
        ],
        CONFIGS,
        FAMILIES,
        ["reference", "cpu", "triton"],
    ),
)
def test_each_format_gives_the_logits_of_its_values(tmp_path, name, family, backend):
    model = load_model(tiny_checkpoint(tmp_path, name, family), backend_named(backend))
    expected = expected_logits(tmp_path / "dense", PROMPT)
    torch.testing.assert_close(next_logits(model, [PROMPT]).cpu(), expected, atol=5e-4, rtol=0)


@pytest.fixture
def real(request):
    folder = request.config.rootpath / "build/quantized" / request.param
    if not folder.exists():
        pytest.skip("run `make build/quantized` first")
    return folder


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("real", REAL_4_BIT + REAL_8_BIT, indirect=True)
def test_a_real_checkpoint_gives_the_logits_of_its_makers_dequantised_weights(
    real, backend, monkeypatch, record_property
):
    if backend == "triton" and not torch.cuda.is_available():
        use_large_tiles(monkeypatch)
    prompt = AutoTokenizer.from_pretrained(real).encode("The longest river is the")
    logits = next_logits(load_model(real, backend_named(backend)), [prompt]).cpu()
    error = (logits - expected_logits(real / "dequantized", prompt)).abs().max().item()
    record_property("error", error)
    # With a scale for each row of int8, the CPU's kernels round the activations to int16.
    assert error < (0.05 if backend == "cpu" and real.name in ("ct-w8a16", "ct-w8a8") else 1e-3)


def use_large_tiles(monkeypatch):
    """The interpreter's time goes by the number of tiles. Other tests cover the real ones."""
    monkeypatch.setattr(MatrixStack, "_tile_shape", lambda *_: TileShape(16, 1024, 256, 4, 1))


@pytest.mark.parametrize(
    "real", [pytest.param(n, marks=pytest.mark.long) for n in REAL_4_BIT], indirect=True
)
def test_real_4_bit_layers_take_at_most_30_percent_of_their_16_bit_memory(real, monkeypatch):
    assert max(layer_memory_shares(real, "none", monkeypatch)) <= 0.3


def test_layers_rounded_to_int4_take_at_most_30_percent_of_their_16_bit_memory(
    tmp_path, monkeypatch
):
    save_weights(tmp_path, **SMALL | {"intermediate_size": 128})
    assert all(0.25 < share <= 0.3 for share in layer_memory_shares(tmp_path, "int4", monkeypatch))


def layer_memory_shares(folder, scheme, monkeypatch):
    """Return the layers' share of their 16-bit size, on the CPU backend and on the Triton one."""
    arenas, stacks, zeros, stack_of = [], [], Arena.zeros, MatrixStack.of
    monkeypatch.setattr(Arena, "zeros", lambda *a: arenas.append(zeros(*a)) or arenas[-1])
    monkeypatch.setattr(MatrixStack, "of", lambda *a: stacks.append(stack_of(*a)) or stacks[-1])
    spec = load_model(folder, CpuBackend(torch.float32), quantize=scheme).spec
    load_model(folder, TritonBackend(torch.device("cpu"), torch.float16), quantize=scheme)
    # Only the embeddings are float32, and the order of a matrix's inputs is kept on the heap.
    on_cpu = sum(tensor.nbytes for tensor in arenas if tensor.dtype != torch.float32)
    tensors = [v for stack in stacks for v in vars(stack).values() if isinstance(v, torch.Tensor)]
    whole = 2 * (spec.num_parameters - spec.num_embedding_parameters)
    return on_cpu / whole, sum(tensor.nbytes for tensor in tensors) / whole


def compressed(**changes):
    return CONFIGS["compressed"] | {"config_groups": {"group_0": {"weights": INTEGERS | changes}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "is bitsandbytes; supported: auto-round, awq, compressed",
        ),
        (CONFIGS["gptq"] | {"bits": 3}, "bits is 3; supported: 4, 8"),
        (CONFIGS["gptq"] | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits is 2"),
        (CONFIGS["gptq"] | {"checkpoint_format": "marlin"}, "marlin"),
        (CONFIGS["gptq"] | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq"}, "has no bits"),
        (CONFIGS["awq"] | {"version": "gemv"}, "gemv"),
        (CONFIGS["fp8"] | {"fmt": "e5m2"}, "e5m2"),
        (CONFIGS["fp8"] | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (CONFIGS["compressed"] | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (CONFIGS["compressed"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (CONFIGS["compressed"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed(num_bits=3), "int3"),
        (compressed(group_size=8), "group size is 8"),
        (compressed(group_size="32"), "group size is '32'"),
        ({"quant_method": "gptq", "bits": "4", "group_size": 32}, 'bits is the text "4"'),
        (compressed(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_an_unknown_scheme_is_refused_from_the_config_alone(
    tiny_model, tmp_path, settings, message
):
    config = json.loads((tiny_model / "config.json").read_text()) | {
        "quantization_config": settings
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=message):
        check_model(tmp_path, EngineOptions())


@pytest.mark.parametrize("name", CONFIGS)
def test_the_index_is_checked_without_the_weights(tmp_path, name):
    folder = tiny_checkpoint(tmp_path, name)
    shards = dict.fromkeys(load_file(folder / "model.safetensors"), "absent.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    check_model(folder, EngineOptions())
    with pytest.raises(SetupError, match="quantised already, so leave out --quantize"):
        check_model(folder, EngineOptions(quantize="int4"))


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "g_idx", lambda x: x * 0, "g_idx of .* does not fit"),
        ("gptq", "qweight", lambda x: x[1:], "do not fit the sizes"),
        ("awq", "qzeros", lambda x: x[1:], "unknown layout"),
        ("fp8", "weight_scale_inv", lambda x: x.T, "does not say which weights each is for"),
        ("fp8", "weight_scale_inv", lambda x: x.to(torch.uint8), "unknown layout"),
        ("fp8", "weight", lambda x: x.view(torch.float8_e5m2), "stored as torch.float8_e5m2"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(tmp_path, name, part, change, message):
    file = tiny_checkpoint(tmp_path, name) / "model.safetensors"
    weights, key = load_file(file), f"model.layers.1.mlp.up_proj.{part}"
    save_file(weights | {key: change(weights[key]).contiguous()}, tmp_path / "changed")
    shutil.move(tmp_path / "changed", file)
    with pytest.raises(SetupError, match=message):
        load_engine(tmp_path, EngineOptions(device="cpu"))


def test_8_bit_weights_with_no_quantization_config_are_refused(tmp_path):
    shutil.copy(tiny_checkpoint(tmp_path, "fp8") / "dense/config.json", tmp_path)
    with pytest.raises(SetupError, match="quantization_config does not describe"):
        load_engine(tmp_path, EngineOptions(device="cpu"))
