"""Padding, static buffers and scheduling a step ahead give the plain loop's tokens."""

import random
from collections import defaultdict

import pytest
import torch

from gpu_worker.engine.backends.cpu import CpuBackend
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request, Sampling
from tests.support.engines import load_model, new_engine

SETTINGS = [
    {},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 0.7, "frequency_penalty": 1.5},
    {"repetition_penalty": 1.5},
]


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, CpuBackend(torch.float32))  # whose logits ignore their neighbours


def some_requests(generator):
    stems = [generator.choices(range(259), k=length) for length in (0, 16, 40)]
    return [
        Request(
            str(number),
            generator.choice(stems) + generator.choices(range(259), k=generator.randint(1, 30)),
            max_tokens=generator.choice([1, 2, 20, 60, 60]),
            sampling=Sampling(seed=number, **generator.choice(SETTINGS)),
            end_tokens=frozenset(generator.sample(range(259), generator.choice([0, 12]))),
            priority=generator.randint(0, 1),
        )
        for number in range(24)
    ]


def run(engine, requests, cancel_after):
    """One request arrives at each step. Some are cancelled once they have so many tokens."""
    arriving, answers = list(requests), defaultdict(list)
    while arriving or engine.has_work:
        if arriving:
            engine.add(arriving.pop())
        for output in engine.step():
            answers[output.request_id].append((output.token, output.finish_reason))
            if len(answers[output.request_id]) == cancel_after.get(output.request_id):
                engine.abort(output.request_id)
    assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_pages
    return answers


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
    answers = run(engine, requests, cancel_after)
    assert answers == run(new_engine(model), requests, cancel_after)
    assert {answer[-1][1] for answer in answers.values()} == {"stop", "length", None}
    assert (engine.scheduler.preemptions > 0) == (num_pages == 10)


def test_a_cancelled_requests_token_does_not_go_to_its_next_attempt(model):
    engine, again = new_engine(model, OverlappedEngine), Request("job", [9, 8], 3)
    engine.add(Request("job", [1, 2, 3], 3))
    assert engine.step() == []
    engine.abort("job")
    assert run(engine, [again], {}) == run(new_engine(model), [again], {})


def test_decode_steps_reuse_a_few_shapes_at_fixed_addresses(model, monkeypatch):
    engine, shapes = new_engine(model, graph_rows=32), defaultdict(set)
    forward = model.forward

    def spying(batch, attend):
        if len(batch.token_ids) == len(batch.sampled_rows):
            inputs = (batch.token_ids, batch.context_lengths, batch.page_tables)
            shapes[len(batch.token_ids)].add(tuple((t.data_ptr(), t.shape) for t in inputs))
        return forward(batch, attend)

    monkeypatch.setattr(model, "forward", spying)
    run(engine, [Request(str(number), [number], 30) for number in range(20)], {})
    assert {rows: len(seen) for rows, seen in shapes.items()} == dict.fromkeys(
        (1, 2, 4, 8, 16, 32), 1
    )
