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
from gpu_worker.engine.backends.gpu.matmul import MatrixStack
from gpu_worker.engine.backends.gpu.matmul_tiles import TileShape
from gpu_worker.engine.backends.host_memory import Arena
from gpu_worker.engine.config.reader import read_spec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.loading import check_model, load_engine
from gpu_worker.engine.models.matrices import MatrixReader
from gpu_worker.engine.models.weights import SafetensorsWeights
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


def edit_weights(folder, changes):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | changes(weights), folder / "changed")
    shutil.move(folder / "changed", folder / "model.safetensors")


def edit_settings(folder, changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def replace_weights_with_an_index(folder):
    shards = dict.fromkeys(load_file(folder / "model.safetensors"), "absent.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def logits_of(folder):
    return next_logits(load_model(folder, backend_named("cpu")), [PROMPT])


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
    # `--quantize` rounds the embeddings to int8, in panels of their own shape.
    arenas = [each for each in arenas if (each.dtype, each.shape[3]) != (torch.int8, 2)]
    stacks = [stack for stack in stacks if stack.value_type == "int4"]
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
        (CONFIGS["compressed"] | {"config_groups": {"W4A16": ["Linear"]}}, "names W4A16"),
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
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_settings(tmp_path, {"quantization_config": settings})
    with pytest.raises(SetupError, match=message):
        check_model(tmp_path, EngineOptions())


@pytest.mark.parametrize("name", CONFIGS)
def test_the_index_is_checked_without_the_weights(tmp_path, name):
    folder = tiny_checkpoint(tmp_path, name)
    replace_weights_with_an_index(folder)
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
    key = f"model.layers.1.mlp.up_proj.{part}"
    edit_weights(tiny_checkpoint(tmp_path, name), lambda old: {key: change(old[key]).contiguous()})
    with pytest.raises(SetupError, match=message):
        load_engine(tmp_path, EngineOptions(device="cpu"))


def test_8_bit_weights_with_no_quantization_config_are_refused(tmp_path):
    shutil.copy(tiny_checkpoint(tmp_path, "fp8") / "dense/config.json", tmp_path)
    with pytest.raises(SetupError, match="quantization_config does not describe"):
        load_engine(tmp_path, EngineOptions(device="cpu"))


@pytest.mark.parametrize("family", ["llama", "qwen 2"])
def test_spare_biases_are_accepted_only_if_they_are_zero(tmp_path, family):
    def biases(weights):
        scales = {name.removesuffix("scales"): v for name, v in weights.items() if "scales" in name}
        return {f"{name}bias": weights.get(f"{name}bias", v[0] * 0) for name, v in scales.items()}

    expected = logits_of(tiny_checkpoint(tmp_path, "gptq", family))
    edit_weights(tmp_path, biases)
    assert logits_of(tmp_path).equal(expected)
    key = "model.layers.1.mlp.up_proj.bias"
    edit_weights(tmp_path, lambda weights: {key: weights[key] + 1})
    with pytest.raises(SetupError, match=f"no use for 1 weights, such as {key}"):
        logits_of(tmp_path)
    replace_weights_with_an_index(tmp_path)
    check_model(tmp_path, EngineOptions())


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888 - 2**32], ids=["first", "second"])
def test_symmetric_zero_points_are_read_alike_in_either_of_gptqs_formats(tmp_path, version, word):
    folder = tiny_checkpoint(tmp_path, "gptq")
    edit_settings(folder, {"quantization_config": CONFIGS["gptq"] | {"format": version}})
    edit_weights(folder, lambda old: {n: v * 0 + word for n, v in old.items() if "qzeros" in n})
    stored, name = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.o_proj"
    spec = read_spec(folder)
    reader = MatrixReader(SafetensorsWeights(folder), torch.device("cpu"), spec.quantization)
    weight = reader.open(name, spec.hidden_size, spec.num_heads * spec.head_dim).read()
    first_values = (stored[f"{name}.qweight"][0] & 15) - 8
    scales = stored[f"{name}.scales"][stored[f"{name}.g_idx"][0]]
    assert weight.dequantize()[:, 0].equal(first_values * scales.float())


def test_the_names_of_early_compressed_tensors_are_understood(tmp_path):
    expected = logits_of(tiny_checkpoint(tmp_path, "compressed"))
    older = {"quantization_config": None, "compression_config": CONFIGS["compressed"]}
    edit_settings(tmp_path, older)
    edit_weights(
        tmp_path, lambda _: {"model.layers.0.self_attn.k_proj.output_scale": torch.ones(1)}
    )
    assert logits_of(tmp_path).equal(expected)


def test_a_checkpoint_that_quantises_only_its_cache_is_a_16_bit_one(tmp_path):
    save_weights(tmp_path, **SMALL)
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    edit_settings(tmp_path, {"quantization_config": settings})
    assert read_spec(tmp_path).quantization is None


def test_early_layouts_of_autogptq_are_refused_with_the_remedy(tmp_path):
    edit_settings(tiny_checkpoint(tmp_path, "gptq"), {"quantization_config": None})
    with pytest.raises(SetupError, match=r"If there is a quantize_config\.json, copy it"):
        logits_of(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit.safetensors")
    with pytest.raises(SetupError, match=r"If gptq_model-4bit\.safetensors is the whole model"):
        logits_of(tmp_path)


def test_an_8_bit_cache_gets_a_warning_if_the_keys_have_biases(tmp_path, caplog):
    options = EngineOptions(device="cpu", kv_dtype="int8")
    for family, is_warned in (("llama", False), ("qwen 2", True)):
        save_weights(tmp_path / family, **SMALL | FAMILIES[family])
        load_engine(tmp_path / family, options)
        assert ("large biases" in caplog.text) == is_warned
    with pytest.raises(SetupError, match="cannot read an 8-bit KV cache"):
        check_model(tmp_path / "llama", EngineOptions(backend="flash", kv_dtype="int8"))
