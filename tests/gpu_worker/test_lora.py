"""An adapter that peft has saved gives peft's answers."""

import json
import shutil
from functools import partial

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.request import Request
from gpu_worker.runtime.model_source import fingerprint
from tests.support.answers import prompt_of
from tests.support.architectures import save_tiny
from tests.support.engines import generate, outputs_of
from tests.support.served_model import ServedModel
from tests.support.tiny_encoder import save_encoder
from tests.support.tiny_model import save_tokenizer
from tests.support.tiny_vision import (
    asking,
    assert_same_as_transformers,
    greedy_answer,
    noise_image,
    save_vision_model,
)

PROMPT = list(range(3, 40))
TUNED = "Tuned: {{ messages[0].content }}"
EVERY = {"target_modules": "all-linear"}
TIED = {"tie_word_embeddings": True}
CASES = {
    "plain": ("llama", {}, {}),
    "rsLoRA with patterns": (
        "llama",
        {},
        EVERY
        | {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"1.mlp.up_proj": 3},
        },
    ),
    "DoRA": ("qwen2", {}, EVERY | {"use_dora": True}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "fused weights": ("phi3", {}, EVERY),
    "a tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "a tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "a trained head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "transposed matrices": (
        "gpt2",
        {},
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    ),
    "transposed matrices beside plain ones": (
        "gpt2",
        {},
        {"target_modules": ["c_proj", "lm_head"]},
    ),
    "a tied head through the adapter": ("gemma2", TIED, {"target_modules": ["lm_head", "up_proj"]}),
    "a hybrid": ("qwen3_5_text", {}, EVERY),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def train(base, folder, spread=0.1, vocab_size=None, **settings):
    """Save an adapter whose every weight differs from its start, and return peft's model."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32", attn_implementation="eager")
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    tuned = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **settings)).eval()
    for weight in tuned.parameters():
        weight.data += torch.randn_like(weight) * spread * weight.requires_grad
    tuned.save_pretrained(folder)
    return tuned


@pytest.fixture
def base(tmp_path):
    def save(model_type="llama", **settings):
        save_tiny(tmp_path / "base", model_type, **settings)
        save_tokenizer(tmp_path / "base")
        return tmp_path / "base"

    return save


@torch.inference_mode()
def assert_same_as_peft(served, tuned, prompt=PROMPT):
    ((output,),) = outputs_of(served.engine, [Request("", prompt, 1, top_logprobs=20)])
    tokens, logprobs = zip(*output.logprobs[0].top, strict=True)
    expected = tuned(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[list(tokens)]
    assert list(logprobs) == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_adapter_gives_pefts_log_probabilities(base, tmp_path, case):
    model_type, config, settings = CASES[case]
    tuned = train(base(model_type, **config), tmp_path / "lora", **settings)
    assert_same_as_peft(ServedModel(tmp_path / "lora"), tuned)


@pytest.mark.long
def test_an_adapter_on_a_real_model_gives_pefts_tokens(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tuned, served = train(name, tmp_path / "lora", 0.03, **EVERY), ServedModel(tmp_path / "lora")
    prompt = served.loaded.tokenizer.encode_text("The longest river in the world is")
    expected = tuned.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0]
    assert prompt + generate(served.engine, [Request("", prompt, 16)])[0][0] == expected.tolist()
    with tuned.disable_adapter():
        plain = tuned.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0]
    assert plain.tolist() != expected.tolist()


def test_an_adapter_for_a_vision_models_text_model_is_merged(tmp_path):
    save_vision_model(tmp_path / "base", "qwen3_5")
    tuned = train(tmp_path / "base", tmp_path / "lora", target_modules=["q_proj", "up_proj"])
    assert_same_as_peft(ServedModel(tmp_path / "lora"), tuned)


def test_an_embedding_adapters_own_prompts_and_pooling_are_used(tmp_path):
    save_encoder(tmp_path / "base")
    tuned = SentenceTransformer(str(tmp_path / "base"), device="cpu", prompts={"query": "Find: "})
    tuned.add_adapter(LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False))
    tuned[1].pooling_mode = "cls"
    tuned.save_pretrained(str(tmp_path / "lora"))
    body = {"input": "The Nile", "prompt_name": "query"}
    (item,) = ServedModel(tmp_path / "lora").respond(body, "/v1/embeddings")["data"]
    assert item["embedding"] == pytest.approx(tuned.encode_query("The Nile").tolist(), abs=1e-4)


def test_an_adapters_own_tokenizer_and_new_tokens_are_used(base, tmp_path):
    tuned = train(
        base(), tmp_path / "lora", vocab_size=260, modules_to_save=["embed_tokens", "lm_head"]
    )
    save_tokenizer(tmp_path / "lora", "<new>{{ messages[0].content }}", added_tokens=["<new>"])
    served = ServedModel(tmp_path / "lora")
    prompt = served.begin({"messages": [{"role": "user", "content": "Hi"}]}).requests[0].prompt
    assert prompt[0] == 259
    assert_same_as_peft(served, tuned, prompt)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json"])
def test_an_adapters_own_template_is_used_without_its_vocabulary(base, tmp_path, file):
    train(folder := base(), tmp_path / "lora")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (tmp_path / "lora" / file).write_text(json.dumps(settings | {"chat_template": TUNED}))
    loaded = ServedModel(tmp_path / "lora").loaded
    assert prompt_of(loaded.tokenizer, asking("Hi")) == "Tuned: Hi"
    assert bool(loaded.side_files) == (file == "chat_template.json")


@pytest.mark.parametrize("in_files", [True, False])
@pytest.mark.parametrize("own", [TUNED, {"default": "Unused", "tool_use": TUNED}])
def test_an_adapters_templates_replace_all_of_its_bases(base, tmp_path, own, in_files):
    train(folder := base(), lora := tmp_path / "lora")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": "Base", "tool_use": "Base with tools"}
    tokenizer.save_pretrained(folder)
    tokenizer.chat_template = own
    tokenizer.save_pretrained(lora, save_jinja_files=in_files)
    assert AutoTokenizer.from_pretrained(ServedModel(lora).folder).chat_template == own


def test_an_adapter_with_only_a_copied_vocabulary_keeps_its_bases_end_token(base, tmp_path):
    train(folder := base(), lora := tmp_path / "lora")
    shutil.copy(folder / "tokenizer.json", lora)
    assert AutoTokenizer.from_pretrained(ServedModel(lora).folder).eos_token == "</s>"


def test_an_adapters_end_token_replaces_the_one_in_its_bases_older_file(base, tmp_path):
    train(folder := base(), lora := tmp_path / "lora")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (lora / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|end|>"}))
    assert AutoTokenizer.from_pretrained(ServedModel(lora).folder).eos_token == "<|end|>"


def test_an_end_token_that_only_the_bases_older_file_names_is_kept(base, tmp_path):
    train(folder := base(), lora := tmp_path / "lora")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "special_tokens_map.json").write_text(
        json.dumps({"eos_token": settings.pop("eos_token")})
    )
    (lora / "tokenizer_config.json").write_text(json.dumps(settings))
    assert AutoTokenizer.from_pretrained(ServedModel(lora).folder).eos_token == "</s>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", {"added_tokens": [{"id": 259, "content": "<tool>"}]}),
        ("added_tokens.json", {"<tool>": 259}),
        ("special_tokens_map.json", {"eos_token": "<|end|>"}),
        ("tokenizer_config.json", {"chat_template": TUNED}),
    ],
)
def test_a_fragment_of_a_changed_tokenizer_is_refused(base, tmp_path, name, content):
    train(base(), lora := tmp_path / "lora")
    (lora / name).write_text(json.dumps(content))
    with pytest.raises(SetupError, match=f"its own {name}, but no tokenizer_config.json that"):
        ServedModel(lora)


def test_a_base_with_no_config_is_refused_by_its_own_path(base, tmp_path):
    train(folder := base(), tmp_path / "lora")
    (folder / "config.json").unlink()
    with pytest.raises(SetupError, match=f"{folder}, has no config.json"):
        ServedModel(tmp_path / "lora")


def test_copies_of_some_of_the_bases_tokenizer_files_change_nothing(base, tmp_path):
    train(folder := base(), lora := tmp_path / "lora")
    expected = prompt_of(ServedModel(lora).loaded.tokenizer, asking("Hi"))
    (folder / "tokenizer.model").write_bytes(b"Only SentencePiece could read this.")
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(folder / name, lora)
    assert prompt_of(ServedModel(lora).loaded.tokenizer, asking("Hi")) == expected


def test_an_adapters_own_vocabulary_is_used_in_its_older_files(base, tmp_path):
    train(base(), lora := tmp_path / "lora")
    letters = {letter: token for token, letter in enumerate(sorted(ByteLevel.alphabet()))}
    (lora / "vocab.json").write_text(json.dumps(letters | {"Hi": 256, "<|endoftext|>": 257}))
    (lora / "merges.txt").write_text("#version: 0.2\nH i\n")
    (lora / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert ServedModel(lora).loaded.tokenizer.encode_chat("Hi") == [256]


@pytest.mark.parametrize("is_alone", [False, True])
def test_an_adapters_own_image_processor_is_used(tmp_path, is_alone):
    save_vision_model(tmp_path / "base", "llava")
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "base", dtype="float32")
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    processor = AutoProcessor.from_pretrained(tmp_path / "base")
    processor.image_processor.image_mean = [3.0, -3.0, 0.0]
    for part in (tuned, processor.image_processor if is_alone else processor):
        part.save_pretrained(tmp_path / "lora")
    oracle, prompts = partial(greedy_answer, tuned.eval(), processor), [(noise_image(0), "Hi")]
    assert_same_as_transformers(ServedModel(tmp_path / "lora"), oracle, prompts)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma3"])
def test_an_adapter_that_makes_a_decoder_a_classifier_is_refused(base, tmp_path, model_type):
    if model_type == "gemma3":
        save_vision_model(tmp_path / "base", model_type)
    else:
        base(model_type)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    settings = LoraConfig(task_type="SEQ_CLS", target_modules=["up_proj"])
    get_peft_model(model, settings).save_pretrained(tmp_path / "lora")
    with pytest.raises(SetupError, match=r"changes score\.weight"):
        ServedModel(tmp_path / "lora")


def test_each_training_of_an_adapter_has_its_own_fingerprint(base, tmp_path):
    train(folder := base(), lora := tmp_path / "lora")
    first = fingerprint(ServedModel(lora).folder)
    tensors = load_file(lora / "adapter_model.safetensors")
    tensors[max(tensors)][-1, -1] += 1
    save_file(tensors, lora / "adapter_model.safetensors")
    assert len({fingerprint(folder), first, fingerprint(ServedModel(lora).folder)}) == 3


def test_a_model_that_was_saved_beside_its_adapter_is_not_merged_twice(base, tmp_path):
    merged = train(base(), tmp_path / "lora").merge_and_unload()
    merged.save_pretrained(tmp_path / "lora")
    save_tokenizer(tmp_path / "lora")
    assert_same_as_peft(ServedModel(tmp_path / "lora"), merged)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"lora_alpha": "16"}, "the alpha '16', which is not a number"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        (
            {"base_model_name_or_path": "/trained/elsewhere"},
            "/trained/elsewhere, which is not here",
        ),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(base, tmp_path, change, cause):
    train(base(), tmp_path / "lora")
    file = tmp_path / "lora" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SetupError, match=cause):
        ServedModel(tmp_path / "lora")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"num_hidden_layers": 2}, r"changes model\.layers\.2\..*base model lacks"),
        ({"num_key_value_heads": 1}, "does not fit its base model"),
        ({"quantization_config": {"quant_method": "fp8"}}, "cannot be merged into quantised"),
    ],
)
def test_an_adapter_for_another_base_model_is_refused(base, tmp_path, other, cause):
    train(base(), tmp_path / "lora")
    base(**other)
    with pytest.raises(SetupError, match=cause):
        ServedModel(tmp_path / "lora")


@pytest.mark.parametrize("text", ['{"cut": ', "7"])
@pytest.mark.parametrize(
    "name",
    [
        "base/config.json",
        "lora/adapter_config.json",
        "lora/generation_config.json",
        "lora/modules.json",
        "lora/tokenizer_config.json",
    ],
)
def test_a_broken_settings_file_is_refused_by_name(base, tmp_path, name, text):
    train(base(), tmp_path / "lora")
    (file := tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=f"Cannot read .*/{file.name}: "):
        ServedModel(tmp_path / "lora")
