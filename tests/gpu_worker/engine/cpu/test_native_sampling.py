"""Tests of the C++ sampling kernel against the torch sampler, which sorts the vocabulary."""

import pytest
import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.request import Sampling
from gpu_worker.engine.sampling import torch_kernels
from tests.support.engines import filters

SETTINGS = [
    Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for temperature in (0, 1e-4, 0.5, 1.7)
    for top_k in (0, 1, 20, 10**12)
    for top_p in (0.0, 0.6, 1.0)
    for min_p in (0.0, 0.1, 1.0)
]


@pytest.fixture
def native(instruction_set):
    sample = CpuBackend(torch.float32, instruction_set).sample
    return lambda logits, settings, draws: sample(logits, filters(settings, draws))


@pytest.mark.parametrize("vocab_size", [1, 7, 259, 1024])
def test_the_same_draw_gives_the_same_token(native, vocab_size):
    logits = torch.randn(len(SETTINGS), vocab_size) * 3
    draws = torch.rand(len(SETTINGS))
    assert native(logits, SETTINGS, draws).equal(
        torch_kernels.sample(logits, filters(SETTINGS, draws))
    )


@pytest.mark.parametrize("draw", [2**-24, 1])
def test_the_extreme_draws_give_a_token_that_the_filters_keep(native, draw):
    settings = [s for s in SETTINGS if s.temperature > 0.1]
    logits = torch.randn(len(settings), 3000)
    tokens = native(logits, settings, [draw] * len(settings))
    assert (
        torch_kernels.distribution(logits, filters(settings, draw))
        .gather(1, tokens.unsqueeze(1))
        .all()
    )


def test_a_tie_goes_to_the_first_token(native):
    logits = torch.zeros(1, 500).index_fill_(1, torch.tensor([130, 131, 400]), 1)
    assert native(logits, [Sampling()], [1]).tolist() == [130]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token(native, value):
    logits = torch.randn(len(SETTINGS), 259)
    logits[::2], logits[1::2, 100] = value, value
    assert set(native(logits, SETTINGS, [0.5] * len(SETTINGS)).tolist()) <= set(range(259))
