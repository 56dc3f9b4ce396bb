"""Every model family gives the same logits and tokens as transformers, from the same weights."""

import json
import random
import shutil
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.engine.config.families import FAMILIES
from gpu_worker.engine.config.reader import read_spec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.loading import check_model, load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request
from tests.support.engines import (
    backend_named,
    generate,
    load_model,
    long_except,
    new_engine,
    next_logits,
    outputs_of,
)
from tests.support.tiny_model import SMALL, save_weights

NEW_TOKENS = 3
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 8192}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + n / 10 for n in range(12)], "long_factor": [*range(2, 14)]}
GEMMA = {"head_dim": 48, "query_pre_attn_scalar": 20, "sliding_window": 9, "rms_norm_eps": 0.05}
GEMMA |= {
    "layer_types": ["sliding_attention", "full_attention"],
    # With tied embeddings, this random model would only repeat its last token.
    "tie_word_embeddings": False,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
GRANITE |= {"attention_multiplier": 0.05, "rms_norm_eps": 0.05, "tie_word_embeddings": True}

CASES = {
    "llama 3": ("llama", {"rope_parameters": LLAMA_3}),
    "qwen 2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen 3": ("qwen3", {"head_dim": 48, "rope_parameters": YARN}),
    "qwen 3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen 3 moe, one dense layer": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "ministral": (
        "ministral",
        {"sliding_window": 5, "head_dim": 32, "layer_types": GEMMA["layer_types"]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "granite": ("granite", GRANITE),
    "smollm 3": ("smollm3", {"no_rope_layers": [0, 1], "tie_word_embeddings": False}),
    "gemma 3": ("gemma3_text", GEMMA),
    "gemma 3 with images": ("gemma3", GEMMA | {"tie_word_embeddings": True}),
    "phi 3": ("phi3", {"sliding_window": 33}),
    "phi 4 mini": ("phi3", {"rope_parameters": LONGROPE}),
}


# These cases run in `make test`. Triton's interpreter is slow, so it runs only Gemma 3, the family
# that uses the most kernels.
QUICK = [*product(CASES, ["reference", "cpu"]), ("gemma 3", "triton")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a function that gives a case's model folder and its transformers model."""

    @cache
    def save(case):
        folder, (model_type, settings) = tmp_path_factory.mktemp("family"), CASES[case]
        return folder, save_weights(folder, model_type=model_type, **SMALL | settings)

    return save


def prompts_of(*lengths):
    tokens = random.Random(0).choices(range(3, 259), k=max(lengths))
    return [[*tokens[: length - 1], 3 + number] for number, length in enumerate(lengths)]


@torch.inference_mode()
def logits_of(oracle, tokens):
    return oracle(torch.tensor([tokens])).logits[0]


def greedy(oracle, prompt):
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        tokens.append(logits_of(oracle, tokens)[-1].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("case", "backend"), long_except(QUICK, CASES, ["reference", "cpu", "triton"])
)
def test_logits_tokens_and_logprobs_are_those_of_transformers(saved, case, backend):
    folder, oracle = saved(case)
    model = load_model(folder, backend_named(backend))
    # The Triton interpreter is slow, so it gets shorter prompts. The longest prompt must still be
    # too long for the attention kernel to read as one block.
    prompts = prompts_of(70, 3) if backend == "triton" else prompts_of(530, 300, 270, 3)
    expected = logits_of(oracle, prompts[0])[-1:]
    torch.testing.assert_close(next_logits(model, prompts[:1]).cpu(), expected, atol=2e-4, rtol=0)

    requests = [Request(str(n), p, NEW_TOKENS, top_logprobs=0) for n, p in enumerate(prompts)]
    answers = outputs_of(new_engine(model, max_batch_tokens=100), requests)
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = greedy(oracle, prompt)
        assert [output.token for output in answer] == tokens
        logprobs = logits_of(oracle, prompt + tokens[:-1])[-NEW_TOKENS:].log_softmax(-1).amax(-1)
        assert [o.logprobs[0].logprob for o in answer] == pytest.approx(logprobs.tolist(), abs=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_every_family_loads_with_the_default_options(saved, case):
    folder, oracle = saved(case)
    (prompt,) = prompts_of(40)
    engine = load_engine(folder, EngineOptions(device="cpu", kv_cache_mb=8, max_context=512))
    ((output,),) = outputs_of(engine, [Request("", prompt, 1, top_logprobs=0)])
    expected = logits_of(oracle, prompt)[-1].log_softmax(-1)[output.token].item()
    assert output.logprobs[0].logprob == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("case", CASES)
def test_every_familys_index_is_checked_without_its_weights(saved, case, tmp_path):
    folder, _ = saved(case)
    shutil.copy(folder / "config.json", tmp_path)
    shards = dict.fromkeys(load_file(folder / "model.safetensors"), "absent.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    check_model(tmp_path, EngineOptions())

    del shards[next(name for name in shards if name.endswith("1.self_attn.o_proj.weight"))]
    index.write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(SetupError, match=r"no weight named model\.layers\.1\.self_attn\.o_proj"):
        check_model(tmp_path, EngineOptions())


def test_every_family_has_a_case(saved):
    assert {type(saved(case)[1]).__name__ for case in CASES} == FAMILIES.keys()


def test_longrope_takes_its_long_factors_only_with_a_longer_context(tmp_path):
    settings = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}
    oracle = save_weights(tmp_path, model_type="phi3", **SMALL | settings)
    assert read_spec(tmp_path).default_context == 64
    for context, length in ((64, 50), (128, 100)):
        model, (prompt,) = load_model(tmp_path, backend_named("cpu"), context), prompts_of(length)
        tokens, _ = generate(new_engine(model), [Request("", prompt, NEW_TOKENS)])
        assert tokens == [greedy(oracle, prompt)]
