"""Padding for CUDA graphs, static buffers and overlapped steps change no generated token."""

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
    # The CPU backend lets tests compare tokens exactly, because its logits for a sequence do not
    # depend on the other sequences in the step.
    return load_model(tiny_model, CpuBackend(torch.float32))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("num_pages", [10, 256], ids=["preempting", "roomy"])
@pytest.mark.parametrize(
    ("engine_class", "graph_batch_size"),
    [(Engine, 32), (OverlappedEngine, 0), (OverlappedEngine, 6)],
)
def test_graphs_and_overlap_change_no_token_across_stops_cancels_and_preemption(
    model, engine_class, graph_batch_size, num_pages, seed
):
    generator = random.Random(seed)
    requests = some_requests(generator)
    cancel_after = {r.id: generator.randint(1, 15) for r in generator.sample(requests, 8)}
    engine = new_engine(
        model,
        engine_class,
        num_pages=num_pages,
        max_batch_tokens=48,
        graph_batch_size=graph_batch_size,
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
    engine, shapes = new_engine(model, graph_batch_size=32), defaultdict(set)
    forward = model.forward

    def spying(step_input, attend):
        if len(step_input.token_ids) == len(step_input.sampled_rows):
            inputs = (step_input.token_ids, step_input.context_lengths, step_input.page_tables)
            shapes[len(step_input.token_ids)].add(tuple((t.data_ptr(), t.shape) for t in inputs))
        return forward(step_input, attend)

    monkeypatch.setattr(model, "forward", spying)
    run_arrivals(engine, [Request(str(number), [number], 30) for number in range(20)], {})
    assert {rows: len(seen) for rows, seen in shapes.items()} == dict.fromkeys(
        (1, 2, 4, 8, 16, 32), 1
    )
