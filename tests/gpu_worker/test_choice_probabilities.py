"""Each option's probability under the constraint, against transformers."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.config.reader import read_spec
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.bodies.chat import ChatBody
from jobs.model.errors import Refusal
from tests.support import thinking_model
from tests.support.answers import begin, run_on
from tests.support.api_client import chat
from tests.support.engines import load_model, new_engine, outputs_of
from tests.support.tiny_model import END_OF_TURN, EOS

# The tiny model has a token for each byte, so these fork at several depths.
OPTIONS = ["bill", "billing", "bills", "tech", "ten", "tend", "é", "è", "other"]
MANY = ["".join(letters) for letters in product("abcde", repeat=3)]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model, max_context=500)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, CpuBackend(torch.float32))


@pytest.fixture
def ask(tiny_model, tokenizer, model):
    engine = new_engine(model, tokenizer=tiny_model)

    def ask(body):
        run_on(engine, answer := begin(tokenizer, body))
        return answer.response()

    return ask


def labels(options=OPTIONS, text="Which one?", **fields):
    return chat(text, choice=options, choice_probabilities=True, **fields)


@torch.inference_mode()
def expected_probabilities(folder, prompt, options, end_tokens):
    """Score each option whole, and renormalise at each token over what the options allow."""
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    encode = AutoTokenizer.from_pretrained(folder).encode
    spellings = [encode(o, add_special_tokens=False, split_special_tokens=True) for o in options]
    found = {}
    for option, tokens in zip(options, spellings, strict=True):
        rows = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].double().exp()
        found[option] = 1
        for depth, row in enumerate(rows):
            alive = (other for other in spellings if other[:depth] == tokens[:depth])
            allowed = {t for other in alive for t in other[depth : depth + 1] or end_tokens}
            taken = tokens[depth : depth + 1] or end_tokens
            found[option] *= (row[list(taken)].sum() / row[list(allowed)].sum()).item()
    return found


def prompt_tokens(tokenizer, text="Which one?"):
    return begin(tokenizer, chat(text)).requests[0].prompt


@pytest.mark.parametrize("engine_class", [Engine, OverlappedEngine])
@pytest.mark.parametrize(
    "options", [OPTIONS, MANY, ["one"], ["same a", "same b"], ["<|end|>", "<|en", "</s>"]], ids=len
)
def test_the_probabilities_are_those_of_transformers(
    tiny_model, tokenizer, model, options, engine_class
):
    text = "A prompt that is longer than a page, and than a step."
    engine = new_engine(model, engine_class, num_pages=12, max_batch_tokens=37)
    ends = [EOS, END_OF_TURN]
    expected = expected_probabilities(tiny_model, prompt_tokens(tokenizer, text), options, ends)
    for is_cached in (False, True):
        run_on(engine, answer := begin(tokenizer, labels(options, text)))
        (choice,), usage = answer.response()["choices"], answer.response()["usage"]
        assert list(choice["choice_probabilities"]) == options
        assert choice["choice_probabilities"] == pytest.approx(expected, rel=1e-3)
        assert sum(choice["choice_probabilities"].values()) == pytest.approx(1)
        assert choice["message"]["content"] == (best := max(expected, key=expected.get))
        assert (choice["finish_reason"], usage["completion_tokens"]) == (
            "stop",
            len(best.encode()) + 1,
        )
        assert bool(usage["prompt_tokens_details"]["cached_tokens"]) == is_cached


@pytest.mark.long
def test_a_real_model_gives_the_probabilities_of_transformers():
    folder = ModelSource.parse("HuggingFaceTB/SmolLM2-135M-Instruct").fetch(read_spec)
    tokenizer = Tokenizer(folder, max_context=500)
    engine = new_engine(load_model(folder, CpuBackend(torch.float32)))
    options = ["very good", "very bad", "very", "good", "bad", "Austria", "Australia", "Austin"]
    for text in ("Rate this: I loved it.", "Where is Vienna?", "Say very good or very bad."):
        run_on(engine, answer := begin(tokenizer, labels(options, text)))
        prompt, ends = prompt_tokens(tokenizer, text), sorted(tokenizer.end_tokens)
        expected = expected_probabilities(folder, prompt, options, ends)
        found = answer.response()["choices"][0]["choice_probabilities"]
        assert found == pytest.approx(expected, rel=1e-3)


def test_options_that_start_differently_need_only_the_prompt(tokenizer):
    (request,) = begin(tokenizer, labels(["billing", "tech", "other"])).requests
    assert (request.prompt, request.max_tokens) == (prompt_tokens(tokenizer), 1)


@pytest.mark.parametrize("text", ["x" * length for length in range(16)], ids=len)
def test_a_further_fork_computes_only_its_own_tokens(tokenizer, model, monkeypatch, text):
    engine, sizes = new_engine(model), []

    def forward(step, forward=engine.runner.forward):
        sizes.append(len(step.token_ids))
        return forward(step)

    monkeypatch.setattr(engine.runner, "forward", forward)
    run_on(engine, begin(tokenizer, labels(["aa", "ab", "ba", "bb", "ca", "cb"], text)))
    assert sizes == [len(prompt_tokens(tokenizer, text)) + 1, 1, 1]


@pytest.mark.parametrize("engine_class", [Engine, OverlappedEngine])
def test_jobs_that_compete_for_pages_get_the_probabilities_that_each_gets_alone(
    tokenizer, model, engine_class
):
    # The prompts end at every place in a page, and each is there twice.
    deep = ["a long common start: " + option for option in OPTIONS]
    bodies = [labels(each, "x" * n) for each in (OPTIONS, deep, deep[:3]) for n in range(16)] * 2
    answers = [begin(tokenizer, body) for body in bodies]
    engine = new_engine(model, engine_class, num_pages=16, max_batch_tokens=50)
    owners, requests = {}, [(answer, answer.requests[0]) for answer in answers]
    while requests or engine.has_work:
        for answer, request in requests:
            owners[key := str(len(owners))] = answer, request.id
            engine.add(replace(request, id=key))
        requests = []
        for output in engine.step():
            answer, request_id = owners[output.request_id]
            answer.add_output(output._replace(request_id=request_id))
            requests += [(answer, answer.restarts.pop()) for _ in answer.restarts[:]]
    assert engine.scheduler.pool.num_free == 16
    for answer, body in zip(answers, bodies, strict=True):
        alone = begin(tokenizer, body)
        while alone.unfinished:
            (request,) = alone.restarts or alone.requests
            alone.restarts.clear()
            alone.add_output(*outputs_of(new_engine(model, num_pages=8), [request])[0])
        found, expected = (a.response()["choices"][0] for a in (answer, alone))
        assert found["choice_probabilities"] == pytest.approx(
            expected["choice_probabilities"], 1e-3
        )


def test_sampled_answers_follow_the_probabilities(ask):
    options = ["ca", "cd", "ce", "d", "e"]
    choices = ask(labels(options, temperature=1, n=128, seed=1))["choices"]
    counts = Counter(choice["message"]["content"] for choice in choices)
    shares = {option: counts[option] / 128 for option in options}
    assert len(counts) > 2
    assert all(c["choice_probabilities"] == pytest.approx(shares, abs=0.1) for c in choices)


def test_a_bias_or_logprobs_apply_to_the_answer_but_not_to_the_probabilities(ask, tokenizer):
    (plain,) = ask(labels(["a", "b"]))["choices"]
    worst = min("ab", key=plain["choice_probabilities"].get)
    (token,) = tokenizer.encode_chat(worst)
    (biased,) = ask(labels(["a", "b"], logit_bias={str(token): 50}))["choices"]
    assert biased["message"]["content"] == worst
    assert biased["choice_probabilities"] == pytest.approx(plain["choice_probabilities"], rel=1e-4)
    (scored,) = ask(labels(["a", "b"], logprobs=True))["choices"]
    assert [each["token"] for each in scored["logprobs"]["content"]] == [
        plain["message"]["content"]
    ]


def test_a_token_limit_cuts_the_likeliest_option_off(ask):
    (choice,) = ask(labels(["same a", "same b"], max_tokens=3))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("sam", "length")


def test_every_endpoint_reports_them_and_only_when_asked(ask):
    wanted = {"choice": OPTIONS, "choice_probabilities": True, "temperature": 0}
    first, second = ask({"prompt": ["One", "Another"]} | wanted)["choices"]
    assert first["choice_probabilities"].keys() == second["choice_probabilities"].keys()
    assert first["choice_probabilities"] != second["choice_probabilities"]
    (choice,) = ask(labels())["choices"]
    response = ask({"input": "Which one?"} | wanted)
    assert response["choice_probabilities"] == pytest.approx(choice["choice_probabilities"], 1e-4)
    assert "choice_probabilities" not in ask(chat(choice=OPTIONS))["choices"][0]


def test_a_stream_has_them_in_its_last_chunk_also_after_a_resume(tiny_model, tokenizer, model):
    engine = new_engine(model, tokenizer=tiny_model)
    # Nothing is forced while logprobs are wanted, so the answer takes a step for each letter.
    body = labels(["same a", "same b"], stream=True, logprobs=True)
    whole = [delta.content for delta in run_on(engine, begin(tokenizer, body))]
    assert ["choice_probabilities" in content for content in whole] == [False] * 6 + [True]
    streamed = run_on(engine, begin(tokenizer, body), steps=4)
    assert 0 < len(streamed) < len(whole)
    resumed = streamed + run_on(engine, begin(tokenizer, body, streamed=streamed))
    assert [delta.content["delta"] for delta in resumed] == [content["delta"] for content in whole]
    expected = pytest.approx(whole[-1]["choice_probabilities"], rel=1e-4)
    assert resumed[-1].content["choice_probabilities"] == expected


def test_a_finished_choice_in_a_checkpoint_gets_them_again(tokenizer, model):
    run_on(new_engine(model), first := begin(tokenizer, labels()))
    second = begin(tokenizer, labels(), checkpoint=first.take_checkpoint())
    run_on(new_engine(model), second)
    assert second.response()["choices"] == first.response()["choices"]


def test_a_reasoning_model_is_scored_after_its_reasoning(tmp_path):
    folder = thinking_model.save(tmp_path)
    engine = new_engine(load_model(folder, CpuBackend(torch.float32)), tokenizer=folder)
    run_on(engine, answer := begin(Tokenizer(folder, 500), labels(["no", "yes"], max_tokens=100)))
    (choice,) = answer.response()["choices"]
    assert choice["message"]["reasoning_content"] == thinking_model.REASONING
    assert choice["message"]["content"] == "yes"
    assert choice["choice_probabilities"]["yes"] > 0.99


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "needs choice"),
        ({"regex": "a"}, "needs choice"),
        ({"choice": ["a" * 999] * 999}, "all"),
    ],
)
def test_they_need_options_within_the_limit(fields, message):
    with pytest.raises(Refusal, match=f"choice_probabilities: .*{message}"):
        ChatBody.read(chat(choice_probabilities=True, **fields))


def test_a_result_that_would_be_too_large_is_refused(tokenizer):
    options = [f"{number:1000}" for number in range(100)]
    body = {"prompt": ["x"] * 200, "choice": options, "choice_probabilities": True}
    with pytest.raises(RequestError, match="result_too_large"):
        begin(tokenizer, body)
