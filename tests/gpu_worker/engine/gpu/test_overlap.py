"""Padding, static buffers and scheduling a step ahead give the plain loop's tokens."""

import random
from collections import defaultdict

import pytest
import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request
from tests.support.engines import load_model, new_engine, run_arrivals, some_requests


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, CpuBackend(torch.float32))  # whose logits ignore their neighbours


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("num_pages", [10, 256], ids=["preempting", "roomy"])
@pytest.mark.parametrize(
    ("kind", "graph_rows"), [(Engine, 32), (OverlappedEngine, 0), (OverlappedEngine, 6)]
)
def test_across_stops_cancels_and_preemption(model, kind, graph_rows, num_pages, seed):
    generator = random.Random(seed)
    requests = some_requests(generator)
    cancel_after = {r.id: generator.randint(1, 15) for r in generator.sample(requests, 8)}
    engine = new_engine(
        model, kind, num_pages=num_pages, max_batch_tokens=48, graph_rows=graph_rows
    )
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


def test_decode_steps_reuse_a_few_shapes_at_fixed_addresses(model, monkeypatch):
    engine, shapes = new_engine(model, graph_rows=32), defaultdict(set)
    forward = model.forward

    def spying(batch, attend):
        if len(batch.token_ids) == len(batch.sampled_rows):
            inputs = (batch.token_ids, batch.context_lengths, batch.page_tables)
            shapes[len(batch.token_ids)].add(tuple((t.data_ptr(), t.shape) for t in inputs))
        return forward(batch, attend)

    monkeypatch.setattr(model, "forward", spying)
    run_arrivals(engine, [Request(str(number), [number], 30) for number in range(20)], {})
    assert {rows: len(seen) for rows, seen in shapes.items()} == dict.fromkeys(
        (1, 2, 4, 8, 16, 32), 1
    )
