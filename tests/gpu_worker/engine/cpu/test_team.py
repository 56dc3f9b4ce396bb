"""The threads that share a kernel's work never depend on each other's cores."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from tests.support.waiting import eventually

# A forked child has only the thread that forked, so its team's helpers never arrive.
WITHOUT_HELPERS = """
import os, signal, numpy as np
from gpu_worker.engine.backends._cpu_kernels import instruction_sets
logits, settings = np.eye(64, dtype=np.float32), np.zeros((64, 5), np.float32)
def sample():
    instruction_sets()["portable"].sample(logits, settings, tokens := np.zeros(64, np.int64), 9)
    return tokens.tolist()
sample()
if not os.fork():
    signal.alarm(30)
    os._exit(sample() != list(range(64)))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_the_leader_finishes_alone_if_no_helper_ever_runs():
    assert subprocess.run([sys.executable, "-c", WITHOUT_HELPERS], check=False).returncode == 0


@pytest.mark.parametrize("threads", [2, 9])
def test_each_item_runs_exactly_once_however_the_threads_interleave(threads):
    # This kernel adds in place, so an item that ran twice, or too late, would show.
    norm, total = CpuBackend(torch.float32).norm(torch.ones(16), 1e-5), torch.zeros(40, 16)
    expected, ones = total.clone(), torch.ones(40, 16)
    for step in range(5000):
        rows = 1 + step * 7 % 40
        torch.set_num_threads(threads)
        norm(total[:rows], ones[:rows])
        torch.set_num_threads(1)
        expected[:rows] += 1
    assert total.equal(expected)


def test_no_thread_stays_pinned():
    # Helpers move off their leader's core, and with more threads than cores some must share it.
    torch.set_num_threads(2 * os.cpu_count() + 1)
    matmul = CpuBackend(torch.float32).matrix(torch.ones(4096, 256))
    for _ in range(20):
        matmul(torch.ones(64, 256))
    eventually(
        lambda: all(
            os.sched_getaffinity(thread.id) == os.sched_getaffinity(0)
            for thread in psutil.Process().threads()
        )
    )


@pytest.mark.parametrize(
    ("rows", "torch_min_rows", "torchs_threads"), [(64, None, 1), (4096, None, 2), (64, 32, 2)]
)
def test_only_a_light_step_takes_torchs_threads_and_it_gives_them_back(
    rows, torch_min_rows, torchs_threads
):
    backend, seen = CpuBackend(torch.bfloat16), []
    backend._launcher.torch_min_rows = torch_min_rows
    with contextlib.suppress(MemoryError), backend.between_light_operations(rows, 576):
        seen.append(torch.get_num_threads())
        raise MemoryError
    assert [*seen, torch.get_num_threads()] == [torchs_threads, 2]
