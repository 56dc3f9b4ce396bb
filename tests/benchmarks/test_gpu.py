"""Tests of the parts of `python -m benchmarks.gpu` that run without a GPU."""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import repeat
from types import SimpleNamespace

import pytest

from benchmarks.gpu import check, host_time, suite
from benchmarks.gpu.isolation import IsolatedRunner
from benchmarks.gpu.plan import SMOKE, TINY
from gpu_worker.engine import overlap
from gpu_worker.engine.options import EngineOptions


def benchmark(request, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *arguments],
        cwd=request.config.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.long
def test_the_smoke_run_checks_triton_and_times_the_baseline(request):
    run = benchmark(request, "--smoke")
    assert run.returncode == 0, run.stdout + run.stderr
    for words in ("triton", "the reference's choice", "generate"):
        assert words in run.stdout


def test_the_suite_prints_checks_timings_and_the_baseline(monkeypatch, capsys):
    """Run the suite in this process on the reference backend, since interpreted Triton is slow."""
    monkeypatch.setattr(suite, "_can_interpret", lambda: False)
    suite.run_suite(SMOKE, SimpleNamespace(run=lambda _name, case: case()))
    printed = capsys.readouterr().out
    for words in (
        "passed tiny reference",
        "tiny reference, steady backlog:",
        "tiny generate, batch of",
    ):
        assert words in printed


@pytest.mark.long
def test_without_a_gpu_a_step_is_counted_and_capacity_is_simulated(request):
    run = benchmark(request, "--shape", "0.6B")
    assert run.returncode == 0, run.stderr
    for words in ("0.6B: ", "launches with graphs", "0 syncs", "ms of host time", "8B on 24 GB"):
        assert words in run.stdout


@pytest.mark.long
def test_host_time_is_measured_on_a_checkouts_own_engine(request, tmp_path):
    assert host_time.measure_in(request.config.rootpath, "0.6B", 8) > 0
    with pytest.raises(subprocess.CalledProcessError):
        host_time.measure_in(tmp_path, "0.6B", 8)


def test_a_failing_case_does_not_stop_later_cases(capsys):
    runner = IsolatedRunner(total_seconds=600, case_seconds=600)
    assert runner.run("raises", partial(int, "x")) is None
    assert runner.run("dies", partial(os._exit, 1)) is None
    assert runner.run("works", partial(int, "7")) == 7
    assert runner.failures == ["raises", "dies"]
    assert "FAILED dies: its process died" in capsys.readouterr().out


def test_a_case_that_hangs_is_killed(capsys):
    assert IsolatedRunner(600, case_seconds=0.1).run("hangs", partial(time.sleep, 600)) is None
    assert "FAILED hangs: out of time" in capsys.readouterr().out


def test_the_check_fails_an_engine_that_feeds_back_wrong_tokens(monkeypatch):
    options = EngineOptions(device="cpu", backend="reference", max_batch_size=4)
    monkeypatch.setattr(
        "gpu_worker.engine.backends.reference.ReferenceBackend.is_asynchronous", True
    )
    assert "the worst is 0.00" in check.check(SMOKE, TINY, options)
    monkeypatch.setattr(overlap, "count", lambda: repeat(0))
    with pytest.raises(check.CheckFailed):
        check.check(SMOKE, TINY, options)
