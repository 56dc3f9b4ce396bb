"""An engine step waits for the GPU only to copy the previous step's tokens to the host."""

from dataclasses import replace

import pytest
import torch
import triton.runtime.interpreter

from benchmarks.gpu.dry_run import count_step
from benchmarks.gpu.meta_device import META, pretending
from benchmarks.gpu.plan import FULL
from gpu_worker.engine import overlap
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.executor import sampler_output
from gpu_worker.engine.request import Request, Sampling
from tests.support.engines import generate, load_model, new_engine

EVERYTHING = Sampling(
    temperature=1, top_k=9, top_p=0.9, min_p=0.01, frequency_penalty=1, repetition_penalty=1.1
)
REQUESTS = [Request("a", [1] * 70, 4, EVERYTHING), Request("b", [2] * 90, 6), Request("c", [3], 9)]


def engine_on(device, folder):
    model = load_model(folder, TritonBackend(device, torch.float16))
    return new_engine(model, overlap.OverlappedEngine, max_batch_tokens=64, graph_rows=4)


def test_a_step_reads_no_tensor_values_on_the_host(interpreter, tiny_model, monkeypatch):
    """Tensors on the meta device have no values, so any read of one on the host raises."""

    class Zeros:
        def __init__(self, tokens):
            self.wait = lambda: [0] * len(tokens)

    monkeypatch.setattr(sampler_output, "Download", Zeros)
    monkeypatch.setattr(triton.runtime.interpreter.InterpretedFunction, "run", lambda *_, **__: 0)
    tokens, _ = generate(engine_on(torch.device("meta"), tiny_model), REQUESTS)
    assert list(map(len, tokens)) == [4, 6, 9]


@pytest.mark.parametrize("name", ["8B", "8B-fp8", "30B-A3B", "qwen2.5-7B", "gemma-4B"])
def test_a_mixed_step_of_a_large_model_has_no_sync_and_replays_a_graph(name):
    eager, recorded = (count_step(FULL.models[name], cuda_graphs=each) for each in (False, True))
    assert (eager.syncs, recorded.syncs) == (0, 0)
    assert recorded.launches < 25 < 300 < eager.launches


def test_a_sync_on_the_meta_device_is_counted_or_raises():
    with pretending(10) as work:
        torch.ones(3, device=META).tolist()
        with pytest.raises(NotImplementedError):
            torch.ones(3, device=META).nonzero()
    assert work.syncs == 1


def test_the_launches_of_experts_do_not_depend_on_their_number():
    model = FULL.models["30B-A3B"]

    def launches(count):
        spec = replace(model.spec, num_layers=2, experts=replace(model.spec.experts, count=count))
        return count_step(replace(model, spec=spec), cuda_graphs=False).launches

    assert launches(8) == launches(128)


@pytest.mark.gpu
def test_a_step_does_not_trigger_torchs_sync_debug_mode(device, tiny_model):
    engine = engine_on(device, tiny_model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens, _ = generate(engine, REQUESTS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert list(map(len, tokens)) == [4, 6, 9]
