"""Compares a real model's tokens and logits with those of transformers, across schedules."""

from itertools import chain

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_worker.engine.backends._cpu_kernels import instruction_sets
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.config.reader import read_spec
from gpu_worker.engine.request import Request
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Speculator
from gpu_worker.runtime.model_source import ModelSource
from tests.support.engines import generate, load_model, new_engine, next_logits

NEW_TOKENS = 24
STORY = "The miller opened the gate, and the water ran down the channel to the wheel. "
QUESTIONS = [
    "Hi",
    "Name three rivers.",
    "What is 17 times 3?",
    "Write a Python function that reverses a string.",
    "Translate into French: the weather is cold today.",
    "日本の首都はどこですか? 🙂",
    "Why is the sky blue? Answer for a child of six, in two sentences.",
    "List the planets, nearest to the sun first.",
    *(
        f"{STORY * count}Say what happened, in {count} words."
        for count in (1, 2, 3, 4, 5, 7, 9, 12)
    ),
]
# A bfloat16 logit may be off by this much, which is about a hundredth of the logits' range.
BFLOAT16_TOLERANCE = 0.5


@pytest.fixture(scope="module")
def folder():
    return ModelSource.parse("HuggingFaceTB/SmolLM2-135M-Instruct").fetch(read_spec)


def prompts_for(folder, questions):
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def run_transformers(folder, prompts):
    """Return the tokens and first logits that transformers gives in float32, prompt by prompt."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    # Pass a mask, or `generate` would mask the end-of-turn token, which is also the padding token.
    inputs = (torch.tensor([prompt]) for prompt in prompts)
    runs = [model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in inputs]
    tokens = [run.sequences[0, len(p) :].tolist() for run, p in zip(runs, prompts, strict=True)]
    return tokens, torch.cat([run.logits[0] for run in runs])


@pytest.fixture(scope="module")
def prompts(folder):
    return prompts_for(folder, QUESTIONS)


@pytest.fixture(scope="module")
def oracle(folder, prompts):
    return run_transformers(folder, prompts)


@pytest.fixture(scope="module", params=["reference", "cpu"])
def model(request, folder):
    if request.param == "cpu":
        return load_model(folder, CpuBackend(torch.float32))
    return load_model(folder, ReferenceBackend(torch.device("cpu"), torch.float32))


def requests(prompts, *, sharing):
    return [
        Request(str(i), prompt, NEW_TOKENS, cache_salt="" if sharing else str(i))
        for i, prompt in enumerate(prompts)
    ]


def assert_16_bit_logits_are_close(folder, prompts, expected, *backend_options):
    backend = CpuBackend(torch.bfloat16, *backend_options)
    logits = next_logits(load_model(folder, backend), prompts)
    assert (logits - expected).abs().max() < BFLOAT16_TOLERANCE


def assert_int8_distribution_is_close(folder, prompts, expected, scheme="int8"):
    model = load_model(folder, CpuBackend(torch.bfloat16), quantize=scheme)
    ours, theirs = next_logits(model, prompts), expected.softmax(-1)
    assert torch.nn.functional.kl_div(ours.log_softmax(-1), theirs, reduction="batchmean") < 0.02


def test_a_sample_of_the_questions_gets_the_same_tokens_and_close_logits(folder):
    """Check two prompts in float32, 16 bits and int8, as a quick sample of the `long` tests."""
    prompts = prompts_for(folder, [QUESTIONS[1], QUESTIONS[8]])
    expected_tokens, expected_logits = run_transformers(folder, prompts)
    engine = new_engine(load_model(folder, CpuBackend(torch.float32)), max_batch_tokens=37)
    tokens, cached = generate(engine, requests(prompts, sharing=True))
    assert tokens == expected_tokens
    assert cached[1] > 0
    assert_16_bit_logits_are_close(folder, prompts, expected_logits)
    assert_int8_distribution_is_close(folder, prompts, expected_logits)
    assert_int8_distribution_is_close(folder, prompts, expected_logits, "w8a8")


@pytest.mark.long
def test_prompts_that_share_steps_but_no_prefix_give_the_same_tokens(model, prompts, oracle):
    engine = new_engine(model)
    tokens, cached = generate(engine, requests(prompts, sharing=False))
    assert tokens == oracle[0]
    assert not any(cached)
    assert engine.scheduler.preemptions == 0


@pytest.mark.long
def test_prefix_hits_within_a_step_and_from_earlier_requests_change_no_token(
    model, prompts, oracle
):
    engine = new_engine(model)
    tokens, cached = generate(engine, requests(prompts, sharing=True))
    assert tokens == oracle[0]
    assert all(cached[1:])
    tokens, cached = generate(engine, requests(prompts, sharing=True))
    assert tokens == oracle[0]
    assert cached == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]


@pytest.mark.long
def test_chunked_prefill_changes_no_token(model, prompts, oracle):
    tokens, _ = generate(new_engine(model, max_batch_tokens=37), requests(prompts, sharing=False))
    assert tokens == oracle[0]


@pytest.mark.parametrize("sharing", [False, True])
@pytest.mark.long
def test_preemption_changes_no_token(model, prompts, oracle, sharing):
    engine = new_engine(model, num_pages=21, max_batch_tokens=100)
    tokens, _ = generate(engine, requests(prompts, sharing=sharing))
    assert tokens == oracle[0]
    assert engine.scheduler.preemptions > 0


@pytest.mark.long
def test_prompt_lookup_saves_steps_and_changes_no_token(model, prompts, oracle):
    engine, steps = new_engine(model), []
    engine.speculator = Speculator(engine.scheduler, [PromptLookup()])
    for request in requests(prompts, sharing=True)[-4:]:
        engine.add(request)
        steps += iter(engine.step, [])
    assert [output.token for step in steps for output in step] == list(chain(*oracle[0][-4:]))
    assert len(steps) < 4 * NEW_TOKENS


@pytest.mark.parametrize(
    ("instruction_set", "weight_dtype"),
    [*((name, torch.bfloat16) for name in instruction_sets()), (None, torch.int16)],
)
@pytest.mark.long
def test_16_bit_logits_stay_close(folder, prompts, oracle, instruction_set, weight_dtype):
    assert_16_bit_logits_are_close(folder, prompts, oracle[1], instruction_set, weight_dtype)


@pytest.mark.long
def test_int8_keeps_the_distribution_close(folder, prompts, oracle):
    assert_int8_distribution_is_close(folder, prompts, oracle[1])
