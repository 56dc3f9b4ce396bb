"""Overlapped steps change no generated token."""

import random

import pytest
import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request
from tests.support.engines import load_model, new_engine, run_arrivals, some_requests


@pytest.fixture(scope="module")
def model(tiny_model):
    # The CPU backend lets tests compare tokens exactly, because its logits for a sequence do not
    # depend on the other sequences in the step.
    return load_model(tiny_model, CpuBackend(torch.float32))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("num_pages", [10, 256], ids=["preempting", "roomy"])
def test_overlap_changes_no_token_across_stops_cancels_and_preemption(model, num_pages, seed):
    generator = random.Random(seed)
    requests = some_requests(generator)
    cancel_after = {r.id: generator.randint(1, 15) for r in generator.sample(requests, 8)}
    engine = new_engine(model, OverlappedEngine, num_pages=num_pages, max_batch_tokens=48)
    answers = run_arrivals(engine, requests, cancel_after)
    assert answers == run_arrivals(new_engine(model), requests, cancel_after)
    assert {answer[-1][1] for answer in answers.values()} == {"stop", "length", None}
    assert (engine.scheduler.preemptions > 0) == (num_pages == 10)


def test_a_cancelled_requests_token_does_not_go_to_its_next_attempt(model):
    engine, again = new_engine(model, OverlappedEngine), Request("job", [9, 8], 3)
    engine.add(Request("job", [1, 2, 3], 3))
    assert engine.step() == []
    engine.abort("job")
    assert run_arrivals(engine, [again], {}) == run_arrivals(new_engine(model), [again], {})
