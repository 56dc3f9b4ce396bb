"""The arithmetic of a GPU's memory, on figures that stand in for a card's."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu.plan import LLAMA_8B
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor import memory_profile
from gpu_worker.engine.executor.memory_profile import DRIVER_RESERVE, MIB, GpuMemory
from gpu_worker.engine.options import EngineOptions, StepLimits
from tests.support.engines import load_model

GIB = 1024 * MIB
BACKEND = SimpleNamespace(
    device=torch.device("cuda", 0), dtype=torch.bfloat16, weight_dtype=torch.bfloat16, page_size=64
)


def pretend_card(monkeypatch, *gibibytes):
    card = GpuMemory(*(amount * GIB for amount in gibibytes))
    monkeypatch.setattr(GpuMemory, "of", lambda _: card)


def test_room_is_our_share_less_what_we_or_others_hold():
    assert GpuMemory(total=80 * GIB, free=63 * GIB, ours=16 * GIB).room(0.5) == 24 * GIB
    assert GpuMemory(80 * GIB, 10 * GIB, 16 * GIB).room(0.9) == 10 * GIB - DRIVER_RESERVE
    assert GpuMemory(80 * GIB, 63 * GIB, 16 * GIB).room(0.1) == 0


def test_a_model_larger_than_the_card(monkeypatch):
    pretend_card(monkeypatch, 12, 11, 0)
    with pytest.raises(SetupError, match=r"needs 15,316 MiB.*has 12,288 MiB.*a smaller model"):
        memory_profile.require_room_for_model(LLAMA_8B, BACKEND, EngineOptions())


def test_the_cache_gets_what_the_largest_step_leaves(monkeypatch):
    pretend_card(monkeypatch, 80, 63, 16)
    monkeypatch.setattr(memory_profile, "run_largest_step", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 20 * GIB)
    model = SimpleNamespace(backend=BACKEND, spec=LLAMA_8B, max_context=8192)

    def cache_mebibytes(**options):
        return 8 * memory_profile.count_pages(
            model, StepLimits(256, 8192), EngineOptions(**options)
        )

    assert cache_mebibytes(gpu_memory_fraction=0.5) == (40 - 20) * 1024 - 256
    assert cache_mebibytes(kv_cache_mb=1000) == 1000
    with pytest.raises(SetupError, match=r"smaller than one page.*--gpu-memory-fraction"):
        cache_mebibytes(gpu_memory_fraction=0.25)
    with pytest.raises(SetupError, match="--kv-cache-mb needs 70,000 MiB"):
        cache_mebibytes(kv_cache_mb=70_000)


@pytest.mark.parametrize("limits", [StepLimits(8, 100), StepLimits(64, 16)], ids=str)
def test_the_profiled_step_is_as_large_as_any_that_can_be_scheduled(
    tiny_model, monkeypatch, limits
):
    model, batches = (
        load_model(tiny_model, ReferenceBackend(torch.device("cpu"), torch.float32)),
        [],
    )
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda b, attend: batches.append(b) or forward(b, attend))
    memory_profile.run_largest_step(model, limits)
    (batch,) = batches
    assert len(batch.token_ids) >= limits.tokens
    assert len(batch.sampled_rows) == 16  # one sequence with all its guesses, or the limit
