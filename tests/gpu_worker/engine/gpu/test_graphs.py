"""Steps that are padded into a graph's static buffers give the tokens of the reference backend."""

import random

import pytest
import torch

from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.core.sequence import Chunk, HeldPages, Sequence
from gpu_worker.engine.executor.step_builder import StepBuilder
from gpu_worker.engine.hardware.devices import Card
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request, Sampling
from tests.support.engines import load_model, new_engine, run_arrivals
from tests.support.tiny_model import SMALL, WINDOWED, WITH_EXPERTS, save_weights

PENALIZED = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.5)


@pytest.mark.parametrize(
    ("settings", "stem_length"),
    [
        pytest.param(WINDOWED, 18, id="windows"),
        pytest.param(WITH_EXPERTS, 18, id="experts", marks=pytest.mark.long),
        pytest.param({}, 130, id="a shared prefix", marks=pytest.mark.long),
    ],
)
def test_every_mixed_step_replays_a_graph_and_changes_no_token(
    device, tmp_path, monkeypatch, settings, stem_length
):
    save_weights(tmp_path, **SMALL | settings)
    choices = random.Random(0).choices
    stem = choices(range(259), k=stem_length)
    prompts = [[*stem, 4, 5], [9], [*stem, 6], stem]
    requests = [
        Request(str(n), p, 4, PENALIZED if n % 2 else Sampling()) for n, p in enumerate(prompts)
    ]
    backend = TritonBackend(device, torch.float32)
    if device.type == "cpu":
        backend.card = Card(multiprocessors=2)
    model, size = load_model(tmp_path, backend), stem_length - 3
    engine = new_engine(model, OverlappedEngine, max_batch_tokens=size, graph_rows=size)
    monkeypatch.setattr(engine.runner, "_forward", lambda *_: pytest.fail("a step was launched"))
    reference = new_engine(load_model(tmp_path, ReferenceBackend(device, torch.float32)))
    assert run_arrivals(engine, requests, {}) == run_arrivals(reference, requests, {})


def test_one_long_sequence_does_not_lengthen_the_others_page_tables():
    builder, chunks = StepBuilder(8, 2, 16), []
    for first, count in ((0, 2), (10, 2000), (5000, 1)):
        tables = [list(range(first, first + count)), list(range(-first, count - first))]
        request = Request(str(first), [0] * 16 * count, 1)
        sequence = Sequence(request, 0, 10**6, request.prompt, pages=HeldPages(tables))
        chunks.append(Chunk(sequence, 16 * count - 1, 16 * count, samples=True))
        step = builder.build(chunks, {})
    assert step.table_starts.tolist() == [0, 2, 2002, 2003]
    for group, entries in enumerate(step.page_tables.tolist()):
        assert entries == [page for c in chunks for page in c.sequence.pages.tables[group]]
