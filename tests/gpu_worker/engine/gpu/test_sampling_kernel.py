"""The Triton sampler, which sorts nothing, draws the same tokens as the one that sorts."""

import pytest
import torch

from gpu_worker.engine.backends.gpu import sampling
from gpu_worker.engine.request import Sampling
from gpu_worker.engine.sampling import torch_kernels
from tests.support.engines import filters

SETTINGS = [
    Sampling(),
    Sampling(temperature=1e-4, top_p=0.5),
    Sampling(temperature=1.3),
    Sampling(temperature=1, min_p=0.1),
    Sampling(temperature=0.6, top_p=0.9),
    Sampling(temperature=9, top_p=0.99),  # This keeps more tokens than the shortlist holds.
    Sampling(temperature=2, top_p=0),
    Sampling(temperature=0.7, top_k=20, top_p=0.8, min_p=0.05),
    Sampling(temperature=3, top_k=1),
    Sampling(temperature=3, top_k=100),  # This is more than the kernel has lanes.
    Sampling(temperature=3, top_k=10**9, top_p=0.5),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK", 64)
    monkeypatch.setattr(sampling, "SHORTLIST", 128)


def logits_for(device, vocab_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(len(SETTINGS), vocab_size, generator=generator) * 3
    return logits.to(device), torch.rand(len(SETTINGS), generator=generator)


@pytest.mark.parametrize(
    ("vocab_size", "seed"),
    [(300, 0), (7, 0), *(pytest.param(700, n, marks=pytest.mark.long) for n in range(1, 6))],
)
def test_the_same_draw_gives_the_same_token(device, vocab_size, seed):
    logits, draws = logits_for(device, vocab_size, seed)
    logits[:, 2::5] = -torch.inf
    table = filters(SETTINGS, draws)
    assert sampling.sample(logits, table).equal(torch_kernels.sample(logits, table))


@pytest.mark.gpu
def test_the_same_draws_give_the_same_tokens_from_a_real_vocabulary(device, monkeypatch):
    monkeypatch.undo()
    torch.manual_seed(0)
    table = filters(settings := SETTINGS[1:] * 40, torch.rand(len(settings)))
    logits = torch.randn(len(table), 151_936, device=device) * 3
    # The two add up the weights in different orders, so a draw at a boundary may get either side.
    sums = torch_kernels.distribution(logits, table).double().cumsum(1)
    drawn, expected = (
        sums.gather(1, kernels.sample(logits, table).unsqueeze(1))
        for kernels in (sampling, torch_kernels)
    )
    assert (drawn - expected).abs().max() < 1e-4


@pytest.mark.parametrize("draw", [2**-24, 1])
def test_the_extreme_draws_give_the_first_and_last_tokens_that_are_kept(device, draw):
    logits, _ = logits_for(device, 150)
    table = filters(SETTINGS[3:], draw)
    kept = torch_kernels.distribution(logits[3:], table) > 0
    expected = [row.nonzero()[-1 if draw == 1 else 0].item() for row in kept]
    assert sampling.sample(logits[3:], table).tolist() == expected


def test_a_tie_goes_to_the_first_token(device):
    logits = torch.zeros(1, 500).index_fill_(1, torch.tensor([131, 194, 400]), 1).to(device)
    assert sampling.sample(logits, filters([Sampling()], 1)).tolist() == [131]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token(device, value):
    logits, _ = logits_for(device, 100)
    logits[::2], logits[1::2, 70] = value, value
    assert set(sampling.sample(logits[:8], filters(SETTINGS[:8], 0.5)).tolist()) <= set(range(100))


def test_tokens_that_tie_with_the_kth_count_towards_top_p(device):
    logits = torch.tensor([[4.0, 3, 3, 3, 0.1]]).log().to(device)
    table = filters([Sampling(temperature=1, top_k=2, top_p=0.5)], 1)
    assert sampling.sample(logits, table).tolist() == [3]
    assert torch_kernels.sample(logits, table).tolist() == [3]
