"""Tests of loading a model: variants of weights and configs, refusals and KV cache sizing."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.loading import check_model, load_engine
from gpu_worker.engine.models import weights
from gpu_worker.engine.options import EngineOptions
from tests.support.engines import next_logits
from tests.support.tiny_model import save_weights

PROMPT = list(range(3, 103))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def assert_equals_transformers(folder):
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor([PROMPT])).logits[:, -1]
    for backend in ("reference", "cpu"):
        ours = load_engine(folder, EngineOptions(backend=backend, dtype="float32")).model
        torch.testing.assert_close(next_logits(ours, [PROMPT]), expected, atol=1e-4, rtol=1e-4)


def edit_config(folder, *, without=None, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    config.pop(without, None)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": False},
        {"tie_word_embeddings": True},
        {"max_shard_size": "100KB"},
        {"head_dim": 32},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 123.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
        {"rope_parameters": {"rope_theta": 5e5, **LLAMA3_ROPE}},
    ],
    ids=str,
)
def test_variants_of_llama_match_transformers(tmp_path, options):
    save_weights(tmp_path, **options)
    assert_equals_transformers(tmp_path)


def test_a_config_from_before_rope_parameters_matches_transformers(tmp_path):
    save_weights(tmp_path)
    edit_config(tmp_path, without="rope_parameters", rope_theta=777.0, rope_scaling=LLAMA3_ROPE)
    assert_equals_transformers(tmp_path)


def test_a_tied_model_that_also_stores_its_head_matches_transformers(tmp_path):
    save_weights(tmp_path, tie_word_embeddings=True)
    edit_weights(
        tmp_path, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"].clone()})
    )
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("lm_head.weight"), "no weight named lm_head.weight"),
        (lambda w: w.update({"model.extra": torch.ones(1)}), "no use for 1 weights.*model.extra"),
        (lambda w: w.update({"model.norm.weight": torch.ones(5)}), r"norm.weight is \[5\]"),
    ],
)
def test_every_weight_is_accounted_for(tmp_path, change, message):
    save_weights(tmp_path, tie_word_embeddings=False)
    edit_weights(tmp_path, change)
    with pytest.raises(SetupError, match=message):
        load_engine(tmp_path, EngineOptions())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MyLlamaForCausalLM"]}, "MyLlamaForCausalLM, because its code"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "dynamic",
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq; supported.*awq.*--quantize"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(tmp_path, changes, message):
    save_weights(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(SetupError, match=message):
        load_engine(tmp_path, EngineOptions())


def test_each_shard_is_opened_once(tmp_path, monkeypatch):
    save_weights(tmp_path, max_shard_size="100KB")
    opened, safe_open = [], weights.safe_open
    monkeypatch.setattr(weights, "safe_open", lambda *a: opened.append(a[0]) or safe_open(*a))
    load_engine(tmp_path, EngineOptions())
    assert opened == sorted(tmp_path.glob("*.safetensors"))
    assert len(opened) > 3


def test_a_model_too_large_for_the_memory_is_refused_from_its_config(
    tiny_model, tmp_path, monkeypatch
):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_config(tmp_path, num_hidden_layers=1000)
    monkeypatch.setattr(machine, "free_memory", lambda *_: 40 * 2**20)
    with pytest.raises(
        SetupError, match=r"40 MiB is free for it\. What would fit: --quantize int4"
    ):
        check_model(tmp_path, EngineOptions(device="cpu"))
    check_model(tmp_path, EngineOptions(device="cpu", quantize="int4"))


def test_a_truncated_weights_file_is_refused(tmp_path):
    save_weights(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SetupError, match="Cannot read safetensors"):
        load_engine(tmp_path, EngineOptions())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_context": 10**6}, "model allows 32768"),
        ({"kv_cache_mb": 10**9}, "the model leaves at most"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tiny_model, options, message):
    with pytest.raises(SetupError, match=message):
        load_engine(tiny_model, EngineOptions(**options))


def test_the_cache_is_sized_from_free_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda *_: 30 * 2**20)
    assert "KV cache 10 MiB" in load_engine(tiny_model, EngineOptions()).describe()
