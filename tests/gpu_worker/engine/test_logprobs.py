"""Tests of log probabilities, against those of transformers, and of logit bias."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request, Sampling
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Speculator
from tests.support.engines import generate, load_model, new_engine, outputs_of, some_requests


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, CpuBackend(torch.float32))


@pytest.mark.parametrize("mode", ["plain", "speculative", "overlapped"])
@torch.inference_mode()
def test_prompt_and_answer_logprobs_match_across_chunks_cache_hits_and_preemption(
    model, tiny_model, mode
):
    oracle, generator = AutoModelForCausalLM.from_pretrained(tiny_model), random.Random(0)
    plain = [*some_requests(generator), Request("one", [7], 2), Request("loop", [5, 6] * 9, 60)]
    variants = [(None, False), (0, False), (3, False), (2, True), (0, True)]
    requests = [
        replace(request, top_logprobs=variants[-n % 5][0], scores_prompt=variants[-n % 5][1])
        for n, request in enumerate(plain[::-1], 1)
    ]
    engine_class = OverlappedEngine if mode == "overlapped" else Engine
    engine = new_engine(model, engine_class, num_pages=14, max_batch_tokens=37)
    if mode == "speculative":
        engine.speculator = Speculator(engine.scheduler, [PromptLookup()])
    answers = outputs_of(engine, requests)
    assert engine.scheduler.preemptions > 0
    tokens = [[output.token for output in answer] for answer in answers]
    assert tokens == generate(new_engine(model), plain[::-1])[0]

    for request, answer, new in zip(requests, answers, tokens, strict=True):
        ours, whole = [each for o in answer for each in o.logprobs], request.prompt + new
        first = 1 if request.scores_prompt else len(request.prompt)
        if request.top_logprobs is None:
            assert ours == []
            continue
        theirs = oracle(torch.tensor([whole])).logits[0, first - 1 : -1].log_softmax(-1)
        for (logprob, top), token, row in zip(ours, whole[first:], theirs, strict=True):
            values, likeliest = row.topk(request.top_logprobs)
            assert logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert dict(top) == pytest.approx(
                dict(zip(likeliest.tolist(), values.tolist(), strict=True)), abs=1e-4
            )


def test_a_step_scores_no_more_rows_than_it_has_logits_for(model):
    engine = new_engine(model)
    for number in range(3):
        engine.add(Request(str(number), [9] * 100, 1, top_logprobs=0, scores_prompt=True))
    scored = sum(len(chunk.scored) for chunk in engine.scheduler.schedule())
    assert scored == engine.scheduler.limits.sampled_rows < 100


def test_a_logit_bias_can_ban_or_force_a_token(model):
    (free,), _ = generate(new_engine(model), [Request("", [5, 6], 1)])
    biased = [
        Request(str(bias), [5, 6], 4, Sampling(logit_bias=(bias,)))
        for bias in ((free[0], -100), (77, 100))
    ]
    (banned, forced), _ = generate(new_engine(model), biased)
    assert free[0] not in banned
    assert forced == [77] * 4
    with pytest.raises(RequestError, match="logit_bias has the token 259"):
        new_engine(model).add(Request("", [5], 1, Sampling(logit_bias=((259, 1),))))
