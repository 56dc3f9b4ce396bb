"""A hybrid model's answer does not depend on what happened to its recurrent states on the way."""

import random
from dataclasses import replace
from functools import cache

import pytest

from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.core.states import StateAllocator
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import EngineOptions, StepLimits
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request
from tests.support.architectures import save_tiny
from tests.support.engines import (
    CountingScheduler,
    generate,
    long_except,
    run_arrivals,
    some_requests,
)

OPTIONS = EngineOptions(device="cpu", dtype="float32", kv_cache_mb=8)
PREFIX = random.Random(0).choices(range(3, 250), k=200)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    @cache
    def load(model_type):
        save_tiny(folder := tmp_path_factory.mktemp("hybrid"), model_type, num_hidden_layers=4)
        return load_engine(folder, OPTIONS).model

    return load


def new_engine(model, pages=256, states=32, tokens=512, engine_class=Engine):
    limits = StepLimits(16, tokens)
    allocator = PageAllocator(BlockPool(pages, 16), model.layout.windows, states)
    runner = ModelRunner(model, pages, limits, num_states=states)
    return engine_class(runner, CountingScheduler(allocator, limits, 1024))


def alone(model, request):
    return generate(new_engine(model), [request])[0][0]


MODELS, SHORTAGES = ["qwen3_5_text", "bamba", "mamba2"], [(14, 32), (256, 3), (256, 1)]


@pytest.mark.parametrize("engine_class", [Engine, OverlappedEngine])
@pytest.mark.parametrize(
    ("model_type", "shortage"),
    long_except([("qwen3_5_text", each) for each in SHORTAGES[:2]], MODELS, SHORTAGES),
    ids=str,
)
def test_answers_are_the_same_after_preemption_for_pages_or_for_states(
    loaded, model_type, shortage, engine_class
):
    model = loaded(model_type)
    requests = [
        replace(r, max_tokens=min(r.max_tokens, 24)) for r in some_requests(random.Random(3))
    ]
    expected, _ = generate(new_engine(model), requests)
    engine = new_engine(model, *shortage, tokens=24, engine_class=engine_class)
    answers = run_arrivals(engine, requests, cancel_after={})
    assert [[token for token, _ in answers[request.id]] for request in requests] == expected
    states = engine.scheduler.allocator.states.pool
    assert (engine.scheduler.preemptions > 0, states.num_free) == (True, states.num_pages)


@pytest.mark.parametrize("states", [2, 32])
def test_a_shared_prefix_is_computed_twice_and_then_comes_from_its_snapshot(loaded, states):
    model = loaded("qwen3_5_text")
    engine, cached = new_engine(model, states=states), []
    for number in range(5):
        request = Request(str(number), PREFIX + [3 + number] * 30, 5)
        (answer,), (count,) = generate(engine, [request])
        assert answer == alone(model, request)
        cached.append(count)
    assert cached == [0, 0, 192, 192, 192]


def test_a_burst_with_one_prefix_is_right_and_mostly_cached(loaded):
    model = loaded("qwen3_5_text")
    requests = [Request(str(n), PREFIX + [3 + n] * (1 + n), 5) for n in range(12)]
    answers, cached = generate(new_engine(model, tokens=128), requests)
    assert answers == [alone(model, request) for request in requests]
    assert cached[2:] == [192] * 10


@pytest.mark.parametrize(("computed", "is_taken"), [(192, True), (195, False)])
def test_an_image_may_take_a_chunk_past_the_places_of_snapshots(computed, is_taken):
    states, sequence = StateAllocator(4, 16), Sequence(Request("", PREFIX, 1), 0, 201, PREFIX)
    sequence.page_hashes = [bytes([page]) for page in range(12)]
    states.allocate(sequence, cached=0, branch=32)
    assert sequence.pages.snapshots == [32, 192]
    sequence.num_computed_tokens = computed
    states.take_snapshot_if_due(sequence)
    assert sequence.pages.snapshots == []
    assert [states.has_snapshot(bytes([page])) for page in (1, 11)] == [False, is_taken]


def test_a_resumed_answer_goes_on_as_it_would_have(loaded):
    model, request = loaded("qwen3_5_text"), Request("", PREFIX, 30)
    (whole,), _ = generate(engine := new_engine(model), [request])
    for each in (engine, new_engine(model)):
        assert generate(each, [replace(request, generated=whole[:17])])[0] == [whole[17:]]


def test_speculation_is_off_and_a_draft_model_is_refused(tmp_path, tiny_model):
    save_tiny(tmp_path, "qwen3_5_text")
    description = load_engine(tmp_path, OPTIONS).describe()
    assert ("recurrent states" in description, "speculative" in description) == (True, False)
    with pytest.raises(SetupError, match=r"--draft-model.*recurrent states"):
        load_engine(tmp_path, OPTIONS, tiny_model)
