"""Pages behind a sliding window are freed, and an 8-bit cache changes the logits little."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.plan import GEMMA_27B, LLAMA_8B
from gpu_worker.engine.backends._cpu_kernels import instruction_sets
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request
from tests.support.engines import (
    generate,
    load_model,
    new_engine,
    next_logits,
    run_arrivals,
    some_requests,
)
from tests.support.simulation import Simulation, new_scheduler
from tests.support.tiny_model import WINDOWED, save_weights


def test_layers_are_grouped_by_their_window_with_little_waste():
    layout = CacheLayout.of(GEMMA_27B, 4096)
    assert (layout.windows, layout.layers_per_page) == ((0,) * 2 + (1024,) * 11, 5)
    assert len(set(layout.places)) == 62
    assert [layout.windows[group] for group, _ in layout.places] == [
        GEMMA_27B.windows.get(layer, 0) for layer in range(62)
    ]
    for spec, context in ((LLAMA_8B, 4096), (GEMMA_27B, 1024)):
        assert CacheLayout.of(spec, context).windows == (0,)


def test_a_sequence_may_be_longer_than_the_cache_if_its_window_is_not():
    simulation = Simulation(scheduler := new_scheduler(num_pages=8, windows=(8,)))
    scheduler.add(Request("long", [1, 0] * 100, 50))
    simulation.drain()
    assert (len(simulation.outputs), scheduler.preemptions) == (50, 0)


def test_a_prefix_is_found_if_only_pages_behind_its_window_are_gone():
    simulation = Simulation(scheduler := new_scheduler(num_pages=20, windows=(0, 8)))
    for name in "ab":
        scheduler.add(Request(name, [1] * 49, 1))
        simulation.drain()
    assert [output.cached_tokens for output in simulation.outputs] == [0, 48]


def test_admission_leaves_pages_only_for_sequences_that_will_need_them():
    def admitted(max_tokens):
        scheduler = new_scheduler(num_pages=8)
        for number in range(8):
            scheduler.add(Request(str(number), [number] * 2, max_tokens))
        return len(scheduler.schedule())

    assert (admitted(3), admitted(4)) == (8, 4)


@pytest.mark.parametrize("engine_class", [Engine, OverlappedEngine])
@pytest.mark.parametrize("seed", range(3))
def test_freeing_pages_changes_no_token(tmp_path, engine_class, seed):
    save_weights(tmp_path, **WINDOWED | {"sliding_window": 20, "num_hidden_layers": 3})
    model = load_model(tmp_path, CpuBackend(torch.float32))
    requests = some_requests(random.Random(seed))
    keeping = new_engine(model, num_pages=1024)
    # An allocator that knows of no windows frees no pages behind them.
    keeping.scheduler.allocator.__init__(keeping.scheduler.pool, (0, 0, 0))
    freeing = new_engine(model, engine_class, num_pages=22, max_batch_tokens=48)
    assert run_arrivals(freeing, requests, {}) == run_arrivals(keeping, requests, {})
    assert freeing.scheduler.preemptions > 0


def test_a_draft_model_with_windows_changes_no_token(tmp_path):
    save_weights(tmp_path / "model", **WINDOWED | {"num_hidden_layers": 8})
    save_weights(tmp_path / "draft", **WINDOWED)
    options = EngineOptions(device="cpu", dtype="float32", prompt_lookup=False, max_context=256)
    engines = (load_engine(tmp_path / "model", options, d) for d in (None, tmp_path / "draft"))
    plain, speculating = (generate(engine, [Request("", [5, 6] * 9, 60)]) for engine in engines)
    assert plain == speculating


@pytest.mark.parametrize("instruction_set", list(instruction_sets()))
def test_an_int8_cache_on_the_cpu_matches_the_references(tiny_model, instruction_set):
    prompts = [random.Random(0).choices(range(259), k=n) for n in (300, 17)]
    cpu = torch.device("cpu")
    native, reference, exact = (
        next_logits(load_model(tiny_model, backend), prompts, 100)
        for backend in (
            CpuBackend(torch.float32, instruction_set, kv_dtype=torch.int8),
            ReferenceBackend(cpu, torch.float32, torch.int8),
            ReferenceBackend(cpu, torch.float32),
        )
    )
    assert (native - reference).abs().max() < 0.01 < (native - exact).abs().max() < 0.15


def test_an_int8_cache_holds_more_tokens_in_the_same_memory(tiny_model):
    options = EngineOptions(device="cpu", dtype="bfloat16", kv_cache_mb=5)
    plain, rounded = (
        load_engine(tiny_model, replace(options, kv_dtype=k)) for k in ("auto", "int8")
    )
    # A head of 16 values takes 32 bytes, or 16 and a scale of 4.
    assert (plain.capacity.max_length, rounded.capacity.max_length) == (20_480, 32_768)
    assert "keys and values int8, KV cache 5 MiB" in rounded.describe()
