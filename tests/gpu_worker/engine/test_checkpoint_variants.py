"""Each way of saving a model gives transformers' logits, and no setting is silently ignored."""

import json
import math
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_worker.engine.config.reader import read_any_spec, read_spec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.loading import check_draft, check_model, load_engine
from gpu_worker.engine.options import EngineOptions
from tests.support.engines import next_logits
from tests.support.served_model import ServedModel
from tests.support.tiny_encoder import save_encoder
from tests.support.tiny_model import save_weights

PROMPT = list(range(3, 103))
THETA = {"rope_type": "default", "rope_theta": 1e6}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
QWEN_1M = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
GEMMA = {"head_dim": 16, "sliding_window": 9}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "llama": {},
    "mistral": {"num_key_value_heads": 6, "sliding_window": None},
    "phi3": {"pad_token_id": 0},
    "qwen2": {"rope_parameters": THETA},
    "qwen3": {"rope_parameters": THETA, "head_dim": 16},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, save_weights(folder, model_type=model_type, **MODELS[model_type])

    return save


@pytest.fixture
def variant(saved, tmp_path):
    """Return a function that copies a model to `tmp_path` with a changed config.

    The function returns the unchanged transformers model.
    """

    def copy(model_type, /, **changes):
        folder, oracle = saved(model_type)
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / "config.json", changes)
        return oracle

    return copy


def edit_json(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_rope(oracle, rope):
    """Return a transformers model with the oracle's weights and other RoPE settings."""
    config = AutoConfig.for_model(**oracle.config.to_dict() | {"rope_parameters": rope})
    model = AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(oracle.state_dict())
    return model


def assert_same_logits(folder, oracle, backend="cpu", **options):
    options = EngineOptions(
        device="cpu", backend=backend, dtype="float32", kv_cache_mb=8, **options
    )
    check_model(folder, options)
    model = load_engine(folder, options).model
    with torch.inference_mode():
        expected = oracle(torch.tensor([PROMPT])).logits[:, -1]
    torch.testing.assert_close(next_logits(model, [PROMPT]), expected, atol=2e-4, rtol=0)
    return model


@pytest.mark.parametrize(
    ("model_type", "key", "positions", "theta"),
    [
        ("qwen2", "type", 32768, {"rope_parameters": None, "rope_theta": 1e6}),
        ("qwen3", "rope_type", 40960, {"rope_parameters": None, "rope_theta": 1e6}),
        # transformers 5 saves rope_theta inside rope_parameters, and loses it on reading this.
        ("qwen3", "rope_type", 40960, {}),
    ],
)
def test_qwens_yarn_block_allows_four_times_the_context(
    variant, tmp_path, model_type, key, positions, theta
):
    block = YARN | {key: "yarn"}
    plain = variant(model_type, rope_scaling=block, max_position_embeddings=positions, **theta)
    oracle = with_rope(plain, THETA | YARN | {"rope_type": "yarn"})
    model = assert_same_logits(tmp_path, oracle, max_context=131072)
    cos, sin = oracle.model.rotary_emb(torch.zeros(1), torch.tensor([[131071]]))
    last_position = torch.cat([cos[0, 0, :8], sin[0, 0, :8]])
    # In float32, an angle this large is only good to a hundredth.
    torch.testing.assert_close(model.layers[0].rotary[-1], last_position, atol=0.01, rtol=0)
    assert read_spec(tmp_path).default_context == positions
    with pytest.raises(SetupError, match=r"model allows 131072$"):
        check_model(tmp_path, EngineOptions(max_context=131073))


def test_deepseeks_attn_factor_cancels_yarns_sharpening(variant, tmp_path):
    block = YARN | {"rope_type": "yarn"}
    plain = variant("qwen3", rope_scaling=block | {"attn_factor": 1 / (1 + 0.1 * math.log(4))})
    assert_same_logits(tmp_path, with_rope(plain, THETA | block | {"attention_factor": 1.0}))


def test_gemmas_rope_scaling_may_use_the_older_key(variant, tmp_path):
    plain = variant("gemma3_text", rope_scaling={"type": "linear", "factor": 8.0})
    scaled = {"full_attention": THETA | {"rope_type": "linear", "factor": 8.0}}
    assert_same_logits(tmp_path, with_rope(plain, plain.config.rope_parameters | scaled))


NULLS = dict.fromkeys(["quantization_config", "rope_scaling", "dual_chunk_attention_config"])
NULLS |= dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window", "use_cache"])
NULLS |= dict.fromkeys(["partial_rotary_factor", "original_max_position_embeddings", "head_dim"])
NULLS |= dict.fromkeys(["attention_dropout", "max_window_layers", "layer_types", "sliding_window"])


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3", "qwen2", "qwen3_moe"])
def test_a_null_setting_counts_as_absent(variant, tmp_path, model_type):
    assert_same_logits(tmp_path, variant(model_type, **NULLS))
    assert read_spec(tmp_path).windows == {}


def test_null_key_heads_mean_one_for_each_query_head(variant, tmp_path):
    assert_same_logits(tmp_path, variant("mistral", num_key_value_heads=None))


def test_a_window_follows_the_model_type_as_in_transformers(variant, tmp_path):
    variant("mistral", architectures=["LlamaForCausalLM"], sliding_window=5)
    assert_same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "decoder", "head"),
    [
        ("gemma3", "model.language_model.", "lm_head."),
        ("gemma3", "model.language_model.", None),
        ("gemma3", "language_model.model.", "language_model.lm_head."),
        ("gemma3", "language_model.", None),
        ("gemma3", "model.language_model.model.", None),
        ("gemma3_text", "model.language_model.", None),
        ("gemma3_text", "", None),
    ],
)
def test_gemma_loads_however_its_decoder_is_nested(variant, tmp_path, model_type, decoder, head):
    oracle = variant(model_type)
    inner = "model.language_model." if model_type == "gemma3" else "model."
    weights = {n.replace(inner, decoder, 1): w.clone() for n, w in oracle.state_dict().items()}
    table = weights.pop("lm_head.weight")
    save_file(weights | ({f"{head}weight": table} if head else {}), tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, oracle)


def test_gemma_uses_a_head_of_its_own_beside_the_language_model(tmp_path):
    oracle = save_weights(tmp_path, model_type="gemma3", **GEMMA)
    oracle.lm_head.weight = torch.nn.Parameter(torch.randn_like(oracle.lm_head.weight) / 8)
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, oracle)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_stacked_experts_give_the_same_logits(saved, tmp_path, backend):
    _, oracle = saved("qwen3_moe")
    oracle.save_pretrained(tmp_path, save_original_format=False, max_shard_size="300KB")
    assert "mlp.experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert_same_logits(tmp_path, oracle, backend)


def test_a_single_file_wins_over_an_index_left_by_an_earlier_save(variant, tmp_path):
    oracle = variant("llama")
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same_logits(tmp_path, oracle)


def test_a_weight_stored_under_two_names_is_refused(variant, tmp_path):
    variant("llama")
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"norm.weight": torch.ones(96)}, file)
    with pytest.raises(SetupError, match=r"both model\.norm\.weight and norm\.weight"):
        load_engine(tmp_path, EngineOptions())


def test_an_index_with_a_weight_that_would_go_unused_is_refused(variant, tmp_path):
    variant("llama")
    names = [*load_file(file := tmp_path / "model.safetensors"), "lm_head.weight_scale"]
    file.unlink()
    index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match=r"no use for 1 weights, such as lm_head\.weight_scale"):
        check_draft(tmp_path)


@pytest.mark.parametrize(
    ("name", "setting", "limit"),
    [
        ("dual_chunk_attention_config", QWEN_1M, 262144),
        ("dual_chunk_attention_config", QWEN_1M | {"original_max_position_embeddings": 512}, 512),
        ("dual_chunk_attention_config", {"chunk_size": 1000, "local_size": 800}, 400),
        ("attention_chunk_size", 8192, 8192),
        ("llama_4_scaling", {"beta": 0.1, "original_max_position_embeddings": 16384}, 16384),
        ("llama_4_scaling_beta", 0.1, 32768),
    ],
)
def test_an_unimplemented_setting_limits_the_context_to_where_it_changes_nothing(
    variant, tmp_path, name, setting, limit
):
    changes = {name: setting}
    if name == "llama_4_scaling_beta":
        changes = {"rope_scaling": {"type": "default", "original_max_position_embeddings": limit}}
        changes["rope_scaling"][name] = setting
    oracle = variant("qwen2", max_position_embeddings=1_010_000, **changes)
    assert assert_same_logits(tmp_path, oracle).max_context == limit
    with pytest.raises(SetupError, match=f"allows {limit} without its {name}, "):
        check_model(tmp_path, EngineOptions(max_context=limit + 1))


def test_a_chunk_longer_than_the_context_changes_nothing(variant, tmp_path):
    variant("qwen2", dual_chunk_attention_config=QWEN_1M)
    with pytest.raises(SetupError, match=r"allows 32768$"):
        check_model(tmp_path, EngineOptions(max_context=32769))


def test_rope_settings_that_change_nothing_are_accepted(variant, tmp_path):
    inert = {"finetuned": True, "extrapolation_factor": 1.0, "mscale_all_dim": None, "factor": 1.0}
    assert_same_logits(tmp_path, variant("qwen2", rope_parameters=THETA | inert))


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"model_type": "olmo"}, "model_type is olmo"),
        ("llama", {"model_type": "mine"}, "model_type is mine"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"quantization": {"bits": 4, "group_size": 64}}, "quant_method is unnamed"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps"),
        ("llama", {"rope_parameters": None, "rope_theta": None}, "has no rope_theta"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen2", {"dual_chunk_attention_config": {"local_size": 8}}, "has no chunk_size"),
        ("qwen2", {"rope_scaling": YARN}, "a factor and no rope_type"),
        ("qwen2", {"rope_parameters": THETA | YARN | {"type": "yarn"}}, "its type is yarn"),
        ("qwen2", {"rope_scaling": YARN | {"type": "yarn", "mscale": 0.7}}, "mscale is 0.7"),
        ("qwen2", {"rope_scaling": YARN | {"type": "yarn", "alpha": 9}}, "alpha is 9"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 8.0}}, "linear"),
        ("gemma3", {"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_without_the_weights(
    variant, tmp_path, model_type, changes, message
):
    variant(model_type, **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=message):
        check_model(tmp_path, EngineOptions())


def test_an_encoder_counts_positions_by_its_model_type_as_in_transformers(tmp_path):
    save_encoder(tmp_path)
    AutoConfig.for_model("roberta", architectures=["BertModel"]).save_pretrained(tmp_path)
    assert read_any_spec(tmp_path).first_position == 2


@pytest.mark.long
def test_an_encoder_with_berts_older_names_gives_the_same_embedding(tmp_path):
    oracle, file = save_encoder(tmp_path), tmp_path / "model.safetensors"
    older = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w
        for name, w in load_file(file).items()
    }
    save_file(older, file)
    (item,) = ServedModel(tmp_path).respond({"input": "Nile"}, "/v1/embeddings")["data"]
    assert item["embedding"] == pytest.approx(oracle.encode("Nile").tolist(), abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 4}}),
    ],
)
def test_an_encoders_unsupported_setting_is_refused_without_the_weights(
    tmp_path, file, name, value
):
    save_encoder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    edit_json(tmp_path / file, {name: value})
    with pytest.raises(SetupError, match=name):
        check_model(tmp_path, EngineOptions())
