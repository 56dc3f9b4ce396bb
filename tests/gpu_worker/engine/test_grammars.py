"""Answers follow their grammar through preemption, overlapped steps and speculative decoding."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request, Sampling
from gpu_worker.engine.speculation.speculator import Speculator
from tests.support.engines import generate, load_model, new_engine
from tests.support.tiny_model import END_OF_TURN, EOS

PATTERN = r"([a-c]{2,9} and then, as ever, (yes|no)! ){2,3}[0-9]{1,4}"


class FaultyProposer:
    """Proposes the right answer with every third token wrong. Some wrong tokens are EOS."""

    name, cost = "a faulty proposer", 0.0

    def __init__(self, answers):
        self.answers = answers

    def confidence(self, _):
        return 10**6

    def propose(self, wanted):
        proposals = {}
        for sequence, count in wanted.items():
            start = len(sequence.generated)
            right = self.answers[int(sequence.request.id)][start : start + count]
            wrong = [EOS, 70, 200]
            proposals[sequence] = [
                token if (start + n) % 3 else wrong[(start + n) // 3 % 3]
                for n, token in enumerate(right, 1)
            ]
        return proposals


@pytest.fixture(scope="module")
def engine_of(tiny_model):
    model = load_model(tiny_model, CpuBackend(torch.float32))
    return partial(new_engine, model, tokenizer=tiny_model)


def request(number=0, grammar=f"start: /{PATTERN}/", **more):
    sampling, ends = Sampling(temperature=1, seed=number), frozenset({EOS, END_OF_TURN})
    return Request(str(number), [5] * 20 + [number], 200, sampling, ends, grammar=grammar, **more)


@pytest.fixture(scope="module")
def answers(engine_of):
    return generate(engine_of(), [request(n) for n in range(12)])[0]


def test_every_answer_matches_and_ends(answers, tiny_model):
    texts = AutoTokenizer.from_pretrained(tiny_model).batch_decode([a[:-1] for a in answers])
    assert all(re.fullmatch(PATTERN, text) for text in texts)
    assert all(answer[-1] in (EOS, END_OF_TURN) for answer in answers)
    assert len(set(texts)) > 6


@pytest.mark.parametrize("engine_class", [Engine, OverlappedEngine])
def test_preemption_changes_no_token(engine_of, answers, engine_class):
    engine = engine_of(engine_class, num_pages=16, max_batch_tokens=24)
    assert generate(engine, [request(n) for n in range(12)])[0] == answers
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.pool.num_free == 16


def test_wrong_speculative_tokens_change_no_token(engine_of, answers):
    engine = engine_of()
    engine.speculator = Speculator(engine.scheduler, [FaultyProposer(answers)])
    speculated, _ = generate(engine, [request(n) for n in range(4)])
    # The last token is left out of the comparison, because it may be EOS or END_OF_TURN.
    assert [tokens[:-1] for tokens in speculated] == [a[:-1] for a in answers[:4]]
    assert engine.take_failures() == {}


def test_an_answer_resumes_from_any_token(engine_of, answers):
    starts = [answers[0][:length] for length in range(1, len(answers[0]) - 1)]
    resumed = [replace(request(), id=str(len(start)), generated=start) for start in starts]
    for start, rest in zip(starts, generate(engine_of(), resumed)[0], strict=True):
        assert start + rest[:-1] == answers[0][:-1]


@pytest.mark.parametrize("engine_class", [Engine, OverlappedEngine])
def test_forced_tokens_take_no_step_of_their_own_and_keep_to_the_limit(engine_of, engine_class):
    engine, sentence = engine_of(engine_class), 'start: "There is no other way to say this."'
    engine.add(request(0, sentence))
    engine.add(replace(request(1, sentence), max_tokens=9))
    steps = []
    while engine.has_work:
        steps.append(engine.step())
    (outputs,) = filter(None, steps)
    assert sorted((o.request_id, o.finish_reason) for o in outputs if o.finish_reason) == [
        ("0", "stop"),
        ("1", "length"),
    ]
    assert len(outputs) == 35 + 9


def test_forced_tokens_are_sampled_when_logprobs_are_requested(engine_of, answers):
    (tokens,), _ = generate(engine_of(), [request(top_logprobs=0)])
    assert tokens[:-1] == answers[0][:-1]


def test_a_grammar_that_does_not_compile_fails_its_request_alone(engine_of, answers):
    engine = engine_of()
    for number in (8, 9):
        engine.add(request(number, "start: /(/"))
    assert generate(engine, [request(0)])[0] == answers[:1]
    failures = engine.take_failures()
    assert {id_: error.code for id_, error in failures.items()} == dict.fromkeys(
        "89", "invalid_grammar"
    )


def test_a_request_can_be_aborted_while_its_grammar_compiles(engine_of):
    (engine := engine_of()).add(request())
    engine.abort("0")
    assert not engine.has_work


@pytest.mark.parametrize("top_logprobs", [None, 0])
def test_text_that_spells_a_special_token_is_forced_as_text(engine_of, tiny_model, top_logprobs):
    asked = request(grammar="start: /a<s>é<[|]end[|]>[0-9]/", top_logprobs=top_logprobs)
    (tokens,), _ = generate(engine := engine_of(), [asked])
    text = AutoTokenizer.from_pretrained(tiny_model).decode(tokens, skip_special_tokens=True)
    assert (text[:-1], engine.take_failures()) == ("a<s>é<|end|>", {})


def test_an_answer_that_has_left_its_grammar_fails(engine_of):
    generate(engine := engine_of(), [request(generated=[200])])
    assert engine.take_failures()["0"].code == "invalid_grammar"
