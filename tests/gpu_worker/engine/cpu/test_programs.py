"""Tests of the CPU backend's record and replay of a forward pass, and of its argument checks."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from gpu_worker.engine.backends._cpu_kernels import Gate, Layout, Matrix, Program, instruction_sets
from gpu_worker.engine.backends.cpu import amx
from gpu_worker.engine.backends.cpu import backend as cpu
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request
from tests.support.engines import generate, load_model, new_engine, next_logits

PORTABLE = instruction_sets()["portable"]
PROMPTS = [[7], list(range(200)), list(range(30, 47))]


def new_program():
    return Program(PORTABLE)


def indices(*values):
    return np.array(values, np.int32)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize("step", [50, 4096])
def test_a_recording_gives_the_same_logits_as_eager_calls(any_model, monkeypatch, step):
    model = any_model
    recorded = next_logits(model, PROMPTS, step)
    monkeypatch.setattr(model.backend, "record", lambda forward: forward)
    torch.testing.assert_close(recorded, next_logits(model, PROMPTS, step), atol=0.03, rtol=0)
    # Only float32 must match closely. In 16 bits, a fused addition can change a later rounding.
    if model.backend.dtype == torch.float32:
        torch.testing.assert_close(recorded, next_logits(model, PROMPTS, step))


def test_a_model_is_fused_and_is_recorded_again_only_for_a_larger_step(tiny_model, monkeypatch):
    model = load_model(tiny_model, cpu.CpuBackend(torch.float32))
    engine, forward, recorded = new_engine(model), model.compute, []
    monkeypatch.setattr(model, "compute", lambda *a: recorded.append(a[0]) or forward(*a))
    for prompt in (*PROMPTS, *PROMPTS):
        generate(engine, [Request("a", prompt, 3)])
    assert list(map(len, recorded)) == [128, 256]
    # Each layer has four matmuls and one attention. The other four operations are the embedding
    # lookup, two row selections and the output head.
    assert len(engine.runner._forward.program) == 5 * model.spec.num_layers + 4


def test_with_amx_large_steps_go_to_torch_if_it_is_faster(tiny_model, monkeypatch):
    options = EngineOptions(dtype="bfloat16", device="cpu")
    monkeypatch.setattr(machine, "has_amx", lambda: True)
    monkeypatch.setattr(cpu, "find_crossover_rows", lambda *_: None)
    native = load_engine(tiny_model, options).model
    monkeypatch.setattr(cpu, "find_crossover_rows", lambda *_: 64)
    monkeypatch.setattr(amx, "PANELS_PER_CALL", 4)
    mixed = load_engine(tiny_model, options).model
    assert "torch's matmuls from 64 rows" in mixed.backend.describe()
    assert next_logits(mixed, PROMPTS, 63).equal(next_logits(native, PROMPTS, 63))
    assert 0 < (next_logits(mixed, PROMPTS) - next_logits(native, PROMPTS)).abs().max() < 0.15


@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
def test_torchs_matmul_applies_the_bias_and_the_activation_too(activation):
    weight, x = torch.randn(2, 48, 32, generator=torch.Generator().manual_seed(0))
    matrix = cpu.CpuBackend(torch.bfloat16).biased(weight / 6, weight[:, 0].clone(), activation)
    assert (matrix.multiply_with_torch(x) - matrix(x)).abs().max() < 0.03


@pytest.mark.parametrize(("fixed_cost", "expected"), [(0, 32), (80, 128), (1000, None)])
def test_the_crossover_is_the_fewest_rows_at_which_torch_is_faster(
    monkeypatch, fixed_cost, expected
):
    # The fake matmuls below return their own duration, so nothing is really timed.
    monkeypatch.setattr(amx, "repeat", lambda call, **_: [call()])
    assert amx.find_crossover_rows(lambda x: fixed_cost + len(x) / 10, len, depth=16) == expected


@pytest.mark.parametrize(
    ("starts", "lengths", "pages", "sampled", "fault"),
    [
        ((0, 1), (1,), (-1,), (), "negative"),
        ((0, 1), (1,), (2,), (), "outside the cache"),
        ((0, 1), (17,), (0,), (), "longer than its page table"),
        ((0, 1), (20,), (0, 1), (), "outside rotary"),
        ((0, 2), (1,), (0,), (), "too many"),
        ((0, 2), (2,), (0,), (), "wrong shape"),
        ((0, 1, 2), (1,), (0,), (), "disagree"),
        ((0, 1), (1,), (0,), (1,), "outside the step"),
    ],
)
def test_a_bad_layout_never_reaches_a_kernel(starts, lengths, pages, sampled, fault):
    program = new_program()
    program.attention(zeros(1, 48), zeros(16, 16), zeros(2, 1, 512), zeros(1, 16))
    arrays = starts, lengths, [pages], (0, len(pages)), sampled
    with pytest.raises(ValueError, match=fault):
        program.run(1, Layout(*(indices(*values) for values in arrays)))


@pytest.mark.parametrize("table_starts", [(0, 1), (-1, 1, 2), (0, 3, 2), (0, 1, 3)])
def test_a_page_table_outside_its_array_never_reaches_a_kernel(table_starts):
    with pytest.raises(ValueError, match=r"disagree|longer than its page table"):
        Layout(*(indices(*v) for v in ((0, 1, 2), (1, 1), [(0, 1)], table_starts, ())))


@pytest.mark.parametrize(
    ("add", "rows", "fault"),
    [
        (lambda p, m: p.lookup(m, indices(20), zeros(1, 16)), 1, "outside the table"),
        (lambda p, m: p.lookup(m, indices(-1), zeros(1, 16)), 1, "outside the table"),
        (lambda p, m: p.linear(m, zeros(1, 16), zeros(1, 20)), 2, "too few rows"),
        (lambda p, m: p.linear(m, zeros(1, 32), zeros(1, 20)), 1, "x has the wrong shape"),
        (lambda p, m: p.linear(m, zeros(1, 16), zeros(1, 16)), 1, "out has the wrong shape"),
        (lambda p, m: p.select(zeros(1, 16), zeros(1, 16)), 1, "fewer rows than the layout"),
        (lambda p, m: PORTABLE.fill_panels(m, zeros(33, 16), 0, 1), 1, "the wrong shape"),
        (lambda p, m: PORTABLE.fill_panels(m, zeros(20, 32), 0, 1), 1, "the wrong shape"),
        (lambda p, m: Matrix(zeros(2, 256), zeros(32), 33, Gate.none), 1, "does not fit"),
        (lambda p, m: Matrix(zeros(2, 256), zeros(20), 20, Gate.none), 1, "must have a scale"),
        (lambda p, m: Matrix(np.zeros((2, 256)), zeros(32), 20, Gate.none), 1, "this dtype"),
    ],
)
def test_a_bad_shape_or_id_never_reaches_a_kernel(add, rows, fault):
    def run():
        add(program := new_program(), Matrix(zeros(2, 256), zeros(32), 20, Gate.none))
        program.run(rows, None)

    with pytest.raises(ValueError, match=fault):
        run()


OVERRUN = """
import tests.support.sanitized, numpy as np
from gpu_worker.engine.backends._cpu_kernels import Gate, instruction_sets
logits = np.lib.stride_tricks.as_strided(np.zeros(4096, np.float32), (1, 4104), (16416, 4))
instruction_sets()["portable"].sample(logits, np.zeros((1, 5), np.float32), np.zeros(1, np.int64))
"""


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="for make sanitize")
def test_the_sanitizer_detects_a_buffer_overrun():
    run = subprocess.run([sys.executable, "-c", OVERRUN], capture_output=True, text=True)
    assert "heap-buffer-overflow" in run.stderr
