"""How a GPU's memory is divided, tested with fake figures in place of a real card."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu.capacity import CARD_24_GB, CARD_80_GB, simulate
from benchmarks.gpu.plan import GEMMA_27B, LLAMA_8B
from gpu_worker.engine.backends.base import page_bytes
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor import memory_profile
from gpu_worker.engine.executor.memory_profile import DRIVER_RESERVE, MIB, GpuMemory
from gpu_worker.engine.fit import limits_for_gpu, require_fit
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.sharding import Shard
from gpu_worker.engine.options import EngineOptions, StepLimits
from tests.support.engines import load_model

GIB = 1024 * MIB
BACKEND = SimpleNamespace(
    device=torch.device("cuda", 0), dtype=torch.bfloat16, kv_dtype=torch.bfloat16, page_size=64
)


def fake_memory(monkeypatch, *, total, free, reserved):
    """Make every GPU report these amounts, which are in GiB."""
    memory = GpuMemory(*(int(amount * GIB) for amount in (total, free, reserved)))
    monkeypatch.setattr(GpuMemory, "of", lambda _: memory)


def fake_cards(monkeypatch, gibibytes):
    fake_memory(monkeypatch, total=gibibytes, free=gibibytes, reserved=0)
    card = SimpleNamespace(total_memory=int(gibibytes * GIB))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)


def test_available_memory_is_the_allowed_fraction_less_what_any_process_holds():
    assert GpuMemory(total=80 * GIB, free=63 * GIB, reserved=16 * GIB).available(0.5) == 24 * GIB
    assert GpuMemory(80 * GIB, 10 * GIB, 16 * GIB).available(0.9) == 10 * GIB - DRIVER_RESERVE
    assert GpuMemory(80 * GIB, 63 * GIB, 16 * GIB).available(0.1) == 0


@pytest.mark.parametrize(
    ("gibibytes", "advice"),
    [
        (12, "--quantize int8, or --tensor-parallel 2 on 2 such GPUs, or a smaller model"),
        (9, "--quantize int4, or --tensor-parallel 4 on"),
        (7.5, "--quantize int4, or --tensor-parallel 4 on"),
        (5, r"a 4-bit checkpoint of it \(such as AWQ\) on 2 such GPUs, or --tensor-parallel 8 on"),
    ],
)
def test_a_model_larger_than_the_card_is_refused_with_what_would_fit(
    monkeypatch, gibibytes, advice
):
    fake_cards(monkeypatch, gibibytes)
    with pytest.raises(SetupError, match=f"needs 15,316 MiB.*What would fit: {advice}"):
        require_fit(LLAMA_8B, EngineOptions())
    require_fit(LLAMA_8B, EngineOptions(tensor_parallel=8))


def test_the_weights_must_leave_room_for_a_step_and_for_the_cache_that_is_asked_for(monkeypatch):
    fake_cards(monkeypatch, 17)  # This leaves 351 MiB beside the weights.
    with pytest.raises(SetupError, match="What would fit"):
        require_fit(LLAMA_8B, EngineOptions())
    lean = EngineOptions(cuda_graphs=False, max_batch_size=16)
    require_fit(LLAMA_8B, replace(lean, kv_cache_mb=300))
    with pytest.raises(SetupError, match="needs 400 MiB, and the model leaves at most 335 MiB"):
        require_fit(LLAMA_8B, replace(lean, kv_cache_mb=400))


@pytest.mark.parametrize(
    ("spec", "mebibytes", "options", "sequences"),
    [
        (LLAMA_8B, 24_564, {}, 256),
        (LLAMA_8B, 46_068, {}, 512),
        (LLAMA_8B, 81_559, {}, 1024),
        (LLAMA_8B, 81_559, {"gpu_memory_fraction": 0.45}, 256),
        (LLAMA_8B, 81_559, {"max_batch_size": 7}, 7),
        (GEMMA_27B, 81_559, {}, 256),
        (GEMMA_27B, 81_559, {"quantize": "fp8"}, 512),
        (GEMMA_27B, 81_559, {"tensor_parallel": 4}, 1024),
    ],
)
def test_a_card_with_more_to_spare_gets_larger_steps(spec, mebibytes, options, sequences):
    assert limits_for_gpu(spec, EngineOptions(**options), mebibytes * MIB).sequences == sequences


def test_a_24_gb_card_holds_120_short_jobs_of_an_8b():
    assert simulate(LLAMA_8B, CARD_24_GB, 150, 60, waves=6).sequences >= 120


@pytest.mark.long
def test_freeing_pages_behind_its_windows_fits_two_and_a_half_times_gemmas_sequences():
    freed, kept = (
        simulate(spec, CARD_80_GB, 3896, 200, waves=10).sequences
        for spec in (GEMMA_27B, replace(GEMMA_27B, windows={}))
    )
    assert freed >= 2.5 * kept


def test_the_cache_gets_what_the_largest_step_leaves(monkeypatch):
    fake_memory(monkeypatch, total=80, free=63, reserved=16)
    monkeypatch.setattr(memory_profile, "run_largest_step", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 20 * GIB)
    model, layout = object.__new__(Decoder), CacheLayout.of(LLAMA_8B, 8192)
    vars(model).update(backend=BACKEND, spec=LLAMA_8B, max_context=8192, shard=Shard())
    vars(model).update(layout=layout, page_bytes=page_bytes(BACKEND, LLAMA_8B, layout))

    def cache_mebibytes(**options):
        size = memory_profile.size_cache(model, StepLimits(256, 8192), EngineOptions(**options))
        return 8 * size.pages

    assert cache_mebibytes(gpu_memory_fraction=0.5) == (40 - 16 - 2 * 4) * 1024 - 256
    assert cache_mebibytes(gpu_memory_fraction=0.5, cuda_graphs=False) == (40 - 16 - 4) * 1024
    assert cache_mebibytes(kv_cache_mb=1000) == 1000
    with pytest.raises(SetupError, match=r"smaller than one page.*--gpu-memory-fraction"):
        cache_mebibytes(gpu_memory_fraction=0.25)
    with pytest.raises(SetupError, match="--kv-cache-mb needs 70,000 MiB"):
        cache_mebibytes(kv_cache_mb=70_000)


@pytest.mark.parametrize("limits", [StepLimits(8, 100), StepLimits(64, 16)], ids=str)
def test_the_profiled_step_is_as_large_as_any_that_can_be_scheduled(
    tiny_model, monkeypatch, limits
):
    model = load_model(tiny_model, ReferenceBackend(torch.device("cpu"), torch.float32))
    forward, inputs = model.compute, []
    monkeypatch.setattr(model, "compute", lambda *each: inputs.append(each) or forward(*each))
    memory_profile.run_largest_step(model, limits)
    ((token_ids, step, _),) = inputs
    assert len(token_ids) >= limits.tokens
    # A step may sample one token per sequence, or 16 (a token and 15 speculative ones) if that is
    # more, but no more than its token limit. That gives 16 in both cases.
    assert len(step.sampled_rows) == 16
