"""`python -m benchmarks.gpu`, as far as it goes without a GPU."""

import os
import subprocess
import sys
import time
from functools import partial

import pytest

from benchmarks.gpu import check
from benchmarks.gpu.plan import SMOKE, TINY
from benchmarks.gpu.trials import Trials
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


def test_the_smoke_run(request):
    run = benchmark(request, "--smoke")
    assert run.returncode == 0, run.stdout + run.stderr
    for words in ("triton", "the reference's choice", "generate"):
        assert words in run.stdout


def test_the_full_run_needs_a_gpu(request):
    run = benchmark(request)
    assert run.returncode == 1
    assert run.stderr.strip().endswith("or use --smoke")


def test_a_failing_trial_does_not_hide_the_next(capsys):
    trials = Trials(seconds_in_all=600, seconds_each=600)
    assert trials.run("raises", partial(int, "x")) is None
    assert trials.run("dies", partial(os._exit, 1)) is None
    assert trials.run("works", partial(int, "7")) == 7
    assert trials.failures == ["raises", "dies"]
    assert "FAILED dies: its process died" in capsys.readouterr().out


def test_a_trial_that_hangs_is_ended(capsys):
    assert Trials(600, seconds_each=0.1).run("hangs", partial(time.sleep, 600)) is None
    assert "FAILED hangs: out of time" in capsys.readouterr().out


def test_the_check_fails_an_engine_that_feeds_back_wrong_tokens(monkeypatch):
    options = EngineOptions(device="cpu", backend="reference", max_batch_size=4)
    monkeypatch.setattr(
        "gpu_worker.engine.backends.reference.ReferenceBackend.is_asynchronous", True
    )
    assert "the worst is 0.00" in check.check(SMOKE, TINY, options)
    monkeypatch.setattr(overlap, "_fill_pending", lambda *_: None)
    with pytest.raises(check.CheckFailed):
        check.check(SMOKE, TINY, options)
