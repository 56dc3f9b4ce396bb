"""Which device and backend the options select, and the errors when they are unavailable."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.engine.backends import registry, self_check
from gpu_worker.engine.backends.gpu import backend as triton_backend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.registry import Target, best_gpu_backend, select_backend
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.devices import devices_for, rank_devices
from gpu_worker.engine.options import EngineOptions
from tests.support.engines import spec_with_heads

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SPEC = spec_with_heads(2, 1, 16)


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    """Shorten the start-up check of backends, which takes seconds in Triton's interpreter."""
    short = partial(registry.require_agreement, steps=((2, 3), (1, 1)))
    monkeypatch.setattr(registry, "require_agreement", short)
    monkeypatch.setattr(self_check, "MATMUL_ROWS", (3,))


def fake_gpus(monkeypatch, count, capability=(9, 0)):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        (0, {}, ["cpu"]),
        (2, {}, ["cuda:0", "cuda:1"]),
        (2, {"device": "cuda"}, ["cuda:0", "cuda:1"]),
        (2, {"device": "cuda:1"}, ["cuda:1"]),
        (2, {"device": "cpu"}, ["cpu"]),
        (2, {"backend": "cpu"}, ["cpu"]),
        (5, {"tensor_parallel": 2}, ["cuda:0", "cuda:2"]),
        (4, {"tensor_parallel": 2, "device": "cuda:1"}, ["cuda:1"]),
        (0, {"tensor_parallel": 2}, ["cpu"]),
    ],
)
def test_the_options_select_these_devices(monkeypatch, gpus, options, expected):
    fake_gpus(monkeypatch, gpus)
    assert list(map(str, devices_for(EngineOptions(**options)))) == expected


@pytest.mark.parametrize(
    ("gpus", "name", "message"),
    [
        (0, "cuda:0", "or use --device cpu"),
        (2, "cuda:2", "try cuda:0, cuda:1"),
        (1, "gpu", "cuda:N"),
    ],
)
def test_a_missing_device_is_refused_with_advice(monkeypatch, gpus, name, message):
    fake_gpus(monkeypatch, gpus)
    with pytest.raises(SetupError, match=message):
        devices_for(EngineOptions(device=name))


def test_ranks_take_consecutive_gpus_and_too_few_are_refused(monkeypatch):
    fake_gpus(monkeypatch, 4)
    ranks = rank_devices(EngineOptions(device="cuda:1", tensor_parallel=3))
    assert list(map(str, ranks)) == ["cuda:1", "cuda:2", "cuda:3"]
    with pytest.raises(
        SetupError, match=r"needs 3 GPUs, and torch sees 2 from cuda:2 on.* 2 or less"
    ):
        rank_devices(EngineOptions(device="cuda:2", tensor_parallel=3))


@pytest.mark.parametrize(("capability", "warns"), [((7, 5), True), ((8, 0), False)])
def test_a_card_before_ampere_gets_a_warning(monkeypatch, caplog, capability, warns):
    fake_gpus(monkeypatch, 1, capability)
    select_backend(GPU, EngineOptions(backend="reference"), SPEC)
    assert ("older than Ampere" in caplog.text) == warns


def test_a_gpu_that_torch_cannot_see_is_logged(monkeypatch, caplog):
    fake_gpus(monkeypatch, 0)
    monkeypatch.setattr(machine, "has_nvidia_driver", lambda: True)
    assert devices_for(EngineOptions()) == [CPU]
    assert "Running on the CPU, beside an NVIDIA driver" in caplog.text


def test_flash_is_used_where_it_suits_and_does_not_set_the_page_size(flash_double, caplog):
    backend = best_gpu_backend(Target(CPU, torch.float16), SPEC)
    assert (backend.name, backend.page_size) == ("triton with flash-attn", 16)
    assert best_gpu_backend(Target(CPU, torch.float16, torch.int8), SPEC).name == "triton"
    assert not caplog.text
    assert best_gpu_backend(Target(CPU, torch.float32), SPEC).name == "triton"
    assert "flash-attn backend cannot run float32" in caplog.text


def test_triton_is_the_default_without_flash(device, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert best_gpu_backend(Target(device, torch.float16), SPEC).name == "triton"
    assert not caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda q, *_, **__: torch.zeros_like(q), "disagrees with the reference by 100.00%"),
        (lambda q, *_, **__: q * torch.nan, "disagrees with the reference by nan%"),
        (lambda *_, **__: 1 / 0, "failed .ZeroDivisionError"),
    ],
    ids=["wrong", "nan", "raises"],
)
def test_a_faulty_backend_is_skipped_with_a_warning_unless_it_was_named(
    flash_double, monkeypatch, caplog, fault, message
):
    monkeypatch.setattr(flash_double, "flash_attn_varlen_func", fault)
    with pytest.raises(SetupError, match=f"The flash backend {message}.*--backend auto"):
        select_backend(CPU, EngineOptions(backend="flash", dtype="float16"), SPEC)
    assert best_gpu_backend(Target(CPU, torch.float16), SPEC).name == "triton"
    assert "Taking the next backend" in caplog.text


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [
        (torch.AcceleratorError, SetupError, r"faulted the GPU \(cause\); try --backend triton$"),
        (torch.OutOfMemoryError, torch.OutOfMemoryError, "cause"),
    ],
)
def test_a_fault_that_would_break_the_next_backend_too_stops_the_start(
    flash_double, monkeypatch, fault, raised, message
):
    def fail(*_, **__):
        raise fault("cause\nadvice")

    monkeypatch.setattr(flash_double, "flash_attn_varlen_func", fail)
    with pytest.raises(raised, match=message):
        best_gpu_backend(Target(CPU, torch.float16), SPEC)


@pytest.mark.parametrize(
    ("kernel", "name"), [("add_and_normalize", "norm"), ("apply_gates", "gated matmul")]
)
def test_the_last_resort_is_the_reference_on_the_same_device(
    device, monkeypatch, caplog, kernel, name
):
    right = getattr(triton_backend, kernel)
    monkeypatch.setattr(triton_backend, kernel, lambda *arguments: right(*arguments) * 1.01)
    backend = best_gpu_backend(Target(device, torch.float32), SPEC)
    assert (type(backend), backend.device) == (ReferenceBackend, device)
    assert f"by 1.00% in its {name}" in caplog.text
    assert "No tuned backend can run" in caplog.text


@pytest.mark.parametrize(
    ("capability", "options", "message"),
    [
        ((7, 5), {"backend": "flash"}, "needs an Ampere GPU.*try --backend triton"),
        ((7, 5), {"dtype": "bfloat16"}, "too old for bfloat16; use --dtype float16"),
        ((9, 0), {"backend": "flash", "dtype": "float32"}, "try --dtype bfloat16"),
        ((9, 0), {"backend": "flash", "kv_dtype": "int8"}, "8-bit KV cache; use --backend auto"),
        ((9, 0), {"backend": "cpu"}, "cannot run on cuda:0"),
    ],
)
def test_options_that_a_gpu_cannot_run_are_refused(monkeypatch, capability, options, message):
    fake_gpus(monkeypatch, 1, capability)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(__spec__=True))
    with pytest.raises(SetupError, match=message):
        select_backend(GPU, EngineOptions(**options), SPEC)


def test_asking_for_flash_when_it_is_not_installed_says_how_to_install_it(monkeypatch):
    fake_gpus(monkeypatch, 1)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(SetupError, match=r"not installed; run pip install .* flash-attn"):
        select_backend(GPU, EngineOptions(backend="flash"), SPEC)
