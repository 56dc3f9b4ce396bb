"""How a GPU's memory is divided, tested with fake figures in place of a real card."""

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


def fake_card(monkeypatch, *gibibytes):
    card = GpuMemory(*(amount * GIB for amount in gibibytes))
    monkeypatch.setattr(GpuMemory, "of", lambda _: card)


def test_available_memory_is_the_allowed_fraction_less_what_any_process_holds():
    assert GpuMemory(total=80 * GIB, free=63 * GIB, reserved=16 * GIB).available(0.5) == 24 * GIB
    assert GpuMemory(80 * GIB, 10 * GIB, 16 * GIB).available(0.9) == 10 * GIB - DRIVER_RESERVE
    assert GpuMemory(80 * GIB, 63 * GIB, 16 * GIB).available(0.1) == 0


def test_a_model_larger_than_the_card_is_refused(monkeypatch):
    fake_card(monkeypatch, 12, 11, 0)
    with pytest.raises(SetupError, match=r"needs 15,316 MiB.*has 12,288 MiB.*a smaller model"):
        memory_profile.require_memory_for_model(LLAMA_8B, BACKEND, EngineOptions())


def test_the_cache_gets_what_the_largest_step_leaves(monkeypatch):
    fake_card(monkeypatch, 80, 63, 16)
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
    model = load_model(tiny_model, ReferenceBackend(torch.device("cpu"), torch.float32))
    forward, inputs = model.forward, []
    monkeypatch.setattr(model, "forward", lambda x, attend: inputs.append(x) or forward(x, attend))
    memory_profile.run_largest_step(model, limits)
    (step_input,) = inputs
    assert len(step_input.token_ids) >= limits.tokens
    # A step may sample one token per sequence, or 16 (a token and 15 speculative ones) if that is
    # more, but no more than its token limit. That gives 16 in both cases.
    assert len(step_input.sampled_rows) == 16
