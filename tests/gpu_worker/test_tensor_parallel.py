"""An engine that is divided among real processes, on gloo, gives the tokens of a single one."""

import queue
import random
import shutil
from collections import defaultdict

import pytest

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.loading import check_model, load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request, Sampling
from gpu_worker.runtime.engine_process import (
    EngineExited,
    EngineLoading,
    EngineProcess,
    EngineReady,
    StepReport,
)
from gpu_worker.runtime.model_source import ModelSource
from tests.support.engines import generate, long_except
from tests.support.quantized import save_quantized
from tests.support.tiny_model import WINDOWED, WITH_EXPERTS, save_weights

# Six KV heads are divided among the ranks, and a single one is copied to each.
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 16, "pad_token_id": 0}
EXPERTS = WITH_EXPERTS | {"moe_intermediate_size": 112, "num_key_value_heads": 1}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 9, "tie_word_embeddings": False}
# Each case has a model's settings, the format of its checkpoint, and the engine's options.
CASES = {
    "dense": ({"tie_word_embeddings": True, "initializer_range": 0.3}, None, {}),
    "experts": (EXPERTS, None, {}),
    "biases and windows": (WINDOWED, None, {}),
    "gemma": (GEMMA, None, {"backend": "reference"}),
    "fused weights": ({"model_type": "phi3"}, "awq", {}),
    "gptq experts": (EXPERTS, "gptq", {}),
    "compressed-tensors": ({}, "compressed", {}),
    "fp8 blocks": ({}, "fp8", {}),
    "rounded as it loads": (EXPERTS, None, {"quantize": "int4"}),
}


def some_requests():
    choices = random.Random(0).choices
    stem = choices(range(259), k=50)
    prompts = [stem + choices(range(259), k=1 + number) for number in range(10)]
    return [Request(str(n), prompt, 90, Sampling(), priority=2) for n, prompt in enumerate(prompts)]


def start(folder, options):
    events = queue.SimpleQueue()
    engine = EngineProcess(ModelSource("model", str(folder)), options)
    engine.listen(events.put)
    while isinstance(event := events.get(timeout=120), EngineLoading):
        pass
    return engine, events, event


def run_in_processes(folder, options, requests):
    """Return the tokens, the number of cached tokens and of preemptions, and the start-up line."""
    engine, events, ready = start(folder, options)
    try:
        assert isinstance(ready, EngineReady), ready
        engine.send(requests, [])
        tokens, cached, preemptions, unfinished = defaultdict(list), 0, 0, len(requests)
        while unfinished:
            report = events.get(timeout=120)
            assert isinstance(report, StepReport), report
            preemptions += report.activity.preemptions
            for output in report.outputs:
                tokens[output.request_id].append(output.token)
                unfinished -= bool(output.finish_reason)
                cached += output.cached_tokens * bool(output.finish_reason)
    finally:
        engine.stop()
    return [tokens[request.id] for request in requests], cached, preemptions, ready.description


@pytest.mark.parametrize(("case", "ranks"), long_except([("experts", 2)], CASES, [2, 3]))
def test_greedy_tokens_equal_one_ranks_with_prefix_hits_and_preemption(tmp_path, case, ranks):
    settings, stored_as, extra = CASES[case]
    # With this many layers, even a rank's small share of the heads fills a cache of 1 MiB.
    folder, layers = tmp_path / "dense", 12 if settings is EXPERTS else 6
    save_weights(folder, **HEADS | settings | {"num_hidden_layers": layers})
    if stored_as:
        save_quantized(folder, folder := tmp_path / "quantized", stored_as)
    common = {
        "device": "cpu",
        "dtype": "float32",
        "max_batch_tokens": 40,
        "max_context": 256,
    } | extra
    expected, _ = generate(load_engine(folder, EngineOptions(**common)), some_requests())
    options = EngineOptions(tensor_parallel=ranks, kv_cache_mb=1, **common)
    tokens, cached, preemptions, description = run_in_processes(folder, options, some_requests())
    assert tokens == expected
    assert len({token for answer in tokens for token in answer}) > 20
    assert f"tensor parallel over {ranks} ranks" in description
    assert cached > 0
    assert preemptions > 0 or settings in (GEMMA, WINDOWED)


@pytest.mark.long
def test_overlapped_steps_and_graphs_work_across_ranks(interpreter_on, tmp_path):
    save_weights(tmp_path, **HEADS | {"num_attention_heads": 2, "num_key_value_heads": 2})
    sampling = Sampling(temperature=1, top_k=20, repetition_penalty=1.2)
    requests = [Request("a", [5, 6, 7], 4, sampling), Request("b", [8] * 20, 3)]
    common = {"device": "cpu", "dtype": "float32", "max_batch_tokens": 16, "max_context": 64}
    expected, _ = generate(load_engine(tmp_path, EngineOptions(**common)), requests)
    options = EngineOptions(tensor_parallel=2, backend="triton", **common)
    tokens, *_, description = run_in_processes(tmp_path, options, requests)
    assert tokens == expected
    assert "CUDA graphs" in description


@pytest.fixture
def interpreter_on(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.mark.long
def test_a_fault_while_loading_is_reported_and_ends_every_rank(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"")
    engine, events, error = start(folder, EngineOptions(device="cpu", tensor_parallel=2))
    assert isinstance(error, SetupError)
    assert "Cannot read safetensors" in str(error)
    while not isinstance(events.get(timeout=120), EngineExited):
        pass
    assert not any(process.is_alive() for process in engine._processes)
    engine.stop()


def test_ranks_that_do_not_divide_the_heads_are_refused_from_the_config(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    for ranks in (3, 4):
        with pytest.raises(SetupError, match="6 attention heads and 2 KV heads; these do: 1, 2, 6"):
            check_model(tmp_path, EngineOptions(device="cpu", tensor_parallel=ranks))
