"""Through the adapter, any architecture gives transformers' results or is refused by name."""

import json
import random
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama import modeling_llama

from gpu_worker.engine.adapter.architecture import read_adapted_spec
from gpu_worker.engine.adapter.loading import load_decoder
from gpu_worker.engine.adapter.probe import find_plan
from gpu_worker.engine.backends.quantization import quantize
from gpu_worker.engine.errors import SetupError, UnsupportedModel
from gpu_worker.engine.loading import build_engine, check_model, load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request
from tests.support.architectures import UNBUILDABLE, VOCABULARY, save_tiny, tiny_config
from tests.support.engines import backend_named, generate, outputs_of
from tests.support.quantized import save_quantized
from tests.support.served_model import ServedModel
from tests.support.tiny_model import SMALL, save_tokenizer, save_weights

TOKENS = random.Random(0).choices(range(3, 250), k=45)
# The second prompt reads pages that the first writes in the same step.
PROMPTS = [TOKENS, [*TOKENS[:35], 7, 8, 9], TOKENS[:3]]
# Each of these takes a way through the adapter that the others do not.
SAMPLE = ("qwen3_5_text", "qwen3_next", "gpt_oss", "gemma4_text", "gemma2", "deepseek_v3")
SAMPLE += ("gpt2", "bamba", "mamba", "bloom", "bart", "diffllama")


def load(folder, **options):
    usual = {"device": "cpu", "dtype": "float32", "model_impl": "transformers", "kv_cache_mb": 8}
    limits = {"max_batch_tokens": 20, "max_batch_size": 8}
    (engine := load_engine(folder, EngineOptions(**usual | limits | options))).warm_up()
    return engine


def load_on_triton(folder):
    """Leave out the start-up check, which takes a minute in Triton's interpreter."""
    spec, options = read_adapted_spec(folder, "generate"), EngineOptions(kv_cache_mb=8)
    model = load_decoder(folder, spec, find_plan(spec, 64), backend_named("triton"), 64)
    return build_engine(model, replace(options, max_batch_tokens=20, max_batch_size=8))


@torch.inference_mode()
def largest_error(engine, oracle, prompts=PROMPTS, length=4):
    """Return the largest error in any log probability, over prefills and decodes."""
    requests = [Request(str(n), p, length, top_logprobs=VOCABULARY) for n, p in enumerate(prompts)]
    errors = []
    for prompt, outputs in zip(prompts, outputs_of(engine, requests), strict=True):
        ids = torch.tensor([prompt + [output.token for output in outputs[:-1]]])
        logits = oracle(input_ids=ids, use_cache=False).logits[0, -length:, :VOCABULARY]
        for output, expected in zip(outputs, logits.log_softmax(-1).clamp(min=-9999), strict=True):
            tokens, actual = zip(*output.logprobs[0].top, strict=True)
            errors.append((torch.tensor(actual) - expected[list(tokens)]).abs().max())
    return torch.stack(errors).max().item()


@pytest.mark.long
def test_every_causal_architecture_is_right_or_is_refused_before_its_download(tmp_path):
    outcomes = defaultdict(set)
    for model_type, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        (folder := tmp_path / model_type).mkdir()
        if model_type in UNBUILDABLE:
            tiny_config(model_type, architectures=[architecture]).save_pretrained(folder)
        else:
            oracle = save_tiny(folder, model_type)
        try:
            engine = load(folder)
        except UnsupportedModel:
            (folder / "model.safetensors").unlink(missing_ok=True)
            with pytest.raises(UnsupportedModel, match=rf"{architecture}.*docs/upstream\.md"):
                check_model(folder, EngineOptions(device="cpu"))
            outcomes["Refused"].add(model_type)
        else:
            assert largest_error(engine, oracle) < 5e-3, model_type
            outcomes["Own" if "own attention" in engine.describe() else "Ours"].add(model_type)
        shutil.rmtree(folder)
    assert len(outcomes["Refused"]) <= 0.2 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    for path in ("Own", "Refused"):
        row = re.search(rf"(?m)^\| {path}\b.*\| (.*) \|$", page)[1]
        assert set(re.findall("`(.+?)`", row)) == outcomes[path]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.long)])
@pytest.mark.parametrize("model_type", SAMPLE)
def test_each_kind_of_model_is_right(tmp_path, model_type, backend):
    oracle, engine = save_tiny(tmp_path, model_type), load(tmp_path, backend=backend)
    assert ("own attention" in engine.describe()) == (model_type in ("bloom", "bart"))
    assert f"run by transformers' {type(oracle).__name__}" in engine.describe()
    assert largest_error(engine, oracle) < 1e-3


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_next", "gpt_oss", "gemma4_text"])
def test_the_most_used_models_are_right_on_the_triton_kernels(tmp_path, model_type):
    oracle, engine = save_tiny(tmp_path, model_type), load_on_triton(tmp_path)
    assert largest_error(engine, oracle, [TOKENS[:23], TOKENS[:2]], length=2) < 1e-3


@pytest.mark.long
@pytest.mark.parametrize("model_type", SAMPLE)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "auto"},
        {"dtype": "bfloat16"},
        {"dtype": "float16", "backend": "reference"},
        {"quantize": "int8"},
    ],
    ids=str,
)
def test_each_kind_of_model_runs_in_fewer_bits(tmp_path, model_type, options):
    # With every expert chosen, rounding cannot change the choice.
    every = (
        {"num_experts_per_tok": 4} if model_type in ("qwen3_next", "gpt_oss", "deepseek_v3") else {}
    )
    oracle = save_tiny(tmp_path, model_type, **every)
    for weight in oracle.parameters() if model_type == "qwen3_5_text" else ():
        # This tiny model's answers swing with the rounding of its weights.
        if "quantize" in options and weight.dim() == 2:
            weight.data = quantize(weight.data, "int8").dequantize()
        elif options.get("dtype") == "bfloat16" and weight.dim() == 2:
            weight.data = weight.data.bfloat16().float()
    assert largest_error(load(tmp_path, **options), oracle) < 0.7


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma2"])
def test_sinks_and_caps_hold_in_a_context_of_several_segments(tmp_path, model_type):
    capped = {"attn_logit_softcapping": 0.5} if model_type == "gemma2" else {}
    oracle = save_tiny(tmp_path, model_type, sliding_window=300, **capped)
    long = random.Random(1).choices(range(3, 250), k=600)
    assert largest_error(load(tmp_path, max_batch_tokens=200), oracle, [long, long[:280]]) < 1e-3


def test_llama_4s_answer_does_not_depend_on_its_row_in_the_step(tmp_path):
    oracle = save_tiny(tmp_path, "llama4_text", floor_scale=64, no_rope_layers=[1, 0, 1, 0])
    engine = load(tmp_path, max_batch_tokens=512)
    assert engine.capacity.max_context == 63
    assert largest_error(engine, oracle, [TOKENS[start:] for start in range(4)]) < 1e-3


@pytest.mark.long
def test_gpt_2_gives_transformers_greedy_tokens():
    served = ServedModel("openai-community/gpt2", kv_cache_mb=20)
    oracle = AutoModelForCausalLM.from_pretrained(served.folder, dtype="float32")
    texts = "The longest river in the world is", "def add(a, b):"
    prompts = list(map(served.loaded.tokenizer.encode_text, texts))
    answers, _ = generate(served.engine, [Request(str(p), p, 24) for p in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert prompt + answer == expected[0].tolist()


@pytest.mark.parametrize("model_type", ["olmo2", "qwen3_5_text", "bloom"])
def test_the_prefix_cache_and_grammars_hold(tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    save_tokenizer(tmp_path)
    body = {"prompt": "The Nile is long. " * 9, "regex": "[a-c]{9}x", "temperature": 0}
    served = ServedModel(tmp_path)
    first, second = (served.respond(body, "/v1/completions") for _ in range(2))
    assert first["choices"] == second["choices"]
    assert set(first["choices"][0]["text"][:9]) <= set("abc")
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 160


@pytest.mark.parametrize(
    "settings", [{"attention_bias": True, "mlp_bias": True}, {"hidden_act": "gelu"}], ids=str
)
def test_a_setting_that_a_family_lacks_takes_the_model_to_the_adapter(tmp_path, settings):
    oracle, engine = save_weights(tmp_path, **settings), load(tmp_path, model_impl="auto")
    assert "transformers' LlamaForCausalLM" in engine.describe()
    assert largest_error(engine, oracle) < 1e-3


def mix_tokens(self, x):
    return self.down_proj(self.up_proj(x + x.roll(1, 1) * (torch.arange(x.shape[1]) > 0)[:, None]))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama", num_hidden_layers=24)
    plain, seen = modeling_llama.LlamaDecoderLayer.__init__, []

    def with_one_odd_layer(self, config, layer_idx):
        plain(self, config, layer_idx)
        if layer_idx == 11:
            seen.append(self)
            self.mlp.forward = mix_tokens.__get__(self.mlp)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "__init__", with_one_odd_layer)
    with pytest.raises(UnsupportedModel, match="LlamaForCausalLM, because its results change"):
        load(tmp_path)
    assert seen


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mine", "architectures": ["Mine"]}, "Mine, because its model_type is mine"),
        ({"architectures": ["MyOlmoForCausalLM"]}, "its code is not in transformers"),
        ({"architectures": ["Olmo2Model"]}, "it is not a decoder"),
        ({"is_causal": False}, "its mask is neither causal nor"),
    ],
)
def test_what_cannot_be_served_is_refused_from_its_config_and_its_code_never_runs(
    tmp_path, change, cause
):
    config = tiny_config("olmo2", architectures=["Olmo2ForCausalLM"]).to_dict() | change
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UnsupportedModel, match=rf"{cause}.*docs/upstream\.md"):
        check_model(tmp_path, EngineOptions(device="cpu"))
    assert not (tmp_path / "ran").exists()


def test_a_missing_or_spare_weight_is_named_from_the_index_alone(tmp_path):
    save_tiny(tmp_path, "qwen2_moe")
    names = list(load_file(tmp_path / "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()

    def check(names):
        index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        check_model(tmp_path, EngineOptions(device="cpu"))

    check([*names, "value_head.weight"])
    with pytest.raises(SetupError, match=r"no weight named model\.layers\.1\.mlp\.experts"):
        check(name for name in names if "layers.1.mlp.experts.2.up_proj" not in name)
    with pytest.raises(SetupError, match=r"no use for the weight .*o_proj\.bias"):
        check([*names, "model.layers.0.self_attn.o_proj.bias"])


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("olmo2", {"tensor_parallel": 2}, "--tensor-parallel is not supported for Olmo2"),
        ("bloom", {"kv_dtype": "int8"}, "leave out --kv-dtype"),
        ("gpt2", {"max_context": 2000}, "the model allows 1024"),
    ],
)
def test_an_option_that_the_adapter_lacks_is_refused(tmp_path, model_type, options, cause):
    save_tiny(tmp_path, model_type)
    with pytest.raises(SetupError, match=cause):
        load(tmp_path, **options)


@pytest.mark.parametrize("model_type", ["roberta", "gpt2", "bart"])
def test_the_last_position_of_the_context_works(tmp_path, model_type):
    oracle, engine = save_tiny(tmp_path, model_type), load(tmp_path, max_batch_tokens=512)
    prompt = (TOKENS * 30)[: engine.capacity.max_context - 2]
    assert largest_error(engine, oracle, [prompt], length=2) < 1e-3


@pytest.mark.parametrize("name", ["awq", "gptq", "compressed", "fp8"])
def test_a_quantised_checkpoint_gives_the_logits_of_its_dequantised_weights(tmp_path, name):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    save_weights(tmp_path / "plain", model_type="qwen3_moe", **SMALL | experts)
    save_quantized(tmp_path / "plain", tmp_path / "packed", name)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype="float32")
    assert largest_error(load(tmp_path / "packed"), oracle) < 5e-3


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-3),
        ({"dtype": "auto"}, 0.2),
        ({"backend": "reference"}, 1e-3),
        pytest.param({"backend": "triton"}, 1e-3, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_mxfp4_experts_give_the_logits_of_transformers_dequantised_ones(
    tmp_path, options, tolerance
):
    oracle = save_tiny(tmp_path, "gpt_oss", num_experts_per_tok=4, num_hidden_layers=2)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, depth, width = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, width, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        oracle.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    config = oracle.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "quantised to 4 bits" in (engine := load(tmp_path, **options)).describe()
    assert largest_error(engine, oracle, [TOKENS[:12]], length=2) < tolerance
