import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import generation

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.request import Request, Sampling
from gpu_worker.engine.sampling import torch_kernels
from gpu_worker.engine.sampling.sampler import Sampler, filters_of
from tests.support.engines import backend_named, generate, load_model, new_engine


def sample(logits, sequences):
    return Sampler(torch_kernels, torch.ones_like(logits, dtype=torch.int32)).sample(
        logits, sequences
    )


def sequence(prompt=(0,), generated=(), **sampling):
    request = Request("id", list(prompt), 100, Sampling(**sampling))
    return Sequence(request, 0, 100, [*prompt, *generated])


def test_filters_keep_what_transformers_keeps():
    settings = [
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        for temperature in (0.5, 1.7)
        for top_k in (0, 1, 20, 10**6)
        for top_p in (0.0, 0.6, 1.0)
        for min_p in (0.0, 0.1)
    ]
    logits = torch.randn(len(settings), 300, generator=torch.Generator().manual_seed(0))
    ours = torch_kernels.distribution(logits.clone(), np.float32(list(map(filters_of, settings))))
    for row, actual, s in zip(logits, ours, settings, strict=True):
        warp = generation.LogitsProcessorList(
            [
                generation.TemperatureLogitsWarper(s.temperature),
                generation.TopKLogitsWarper(s.top_k or 300),
                generation.TopPLogitsWarper(s.top_p),
                generation.MinPLogitsWarper(s.min_p),
            ]
        )
        torch.testing.assert_close(actual / actual.sum(), warp(None, row[None])[0].softmax(-1))


def test_draws_follow_the_distribution():
    logits = torch.tensor([0.1, 0.5, 0.01, 0.39]).log().repeat(4000, 1)
    counts = Counter(
        sample(
            logits,
            [sequence(temperature=1, top_k=3, seed=s) for s in range(4000)],
        ).tolist()
    )
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(
        [0.1, 0.5, 0, 0.4], abs=0.03
    )
    assert counts[2] == 0


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"presence_penalty": 0.5}, [2, 1.5, -2.5, 2]),
        ({"frequency_penalty": 0.5}, [2, 1, -2.5, 2]),
        ({"repetition_penalty": 2}, [1, 1, -4, 2]),
    ],
)
def test_each_penalty_changes_only_the_tokens_that_it_counts(penalty, expected):
    logits = torch.tensor([[2.0, 2, -2, 2]] * 2)
    sample(
        logits,
        [sequence(prompt=[0], generated=[1, 1, 2], **penalty), sequence(generated=[1])],
    )
    assert logits.tolist() == [expected, [2, 2, -2, 2]]


def test_a_tiny_temperature_is_greedy():
    logits = torch.tensor([[1.0, 30, 29]] * 2)
    sequences = [sequence(temperature=1e-40), sequence(temperature=1e-4)]
    assert sample(logits, sequences).tolist() == [1, 1]


def test_a_seed_holds_beside_other_requests_and_through_preemption(tiny_model):
    model = load_model(tiny_model, CpuBackend(torch.bfloat16))

    def request(name, seed, priority=0):
        return Request(name, [5, 6, 7], 60, Sampling(temperature=1, seed=seed), priority=priority)

    (alone,), _ = generate(new_engine(model), [request("seeded", 42)])
    crowded = new_engine(model, num_pages=9)
    tokens, _ = generate(crowded, [request("a", 1), request("seeded", 42, 2), request("b", 2)])
    assert crowded.scheduler.preemptions > 0
    assert tokens[1] == alone
    assert tokens[0] != alone


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_counts_that_are_kept_equal_counts_that_are_made_afresh(backend):
    """Sequences come and go through too few slots, and gain none, one or several tokens a step."""
    generator, kernels = random.Random(0), backend_named(backend)
    sampler = Sampler(kernels, torch.ones(3, 20, dtype=torch.int32, device=kernels.device))
    sequences = [
        sequence(
            [1, 2, 2],
            [3, 4],
            repetition_penalty=1.3,
            presence_penalty=-0.1 * n,
            frequency_penalty=0.7,
        )
        for n in range(5)
    ]
    sequences[0].request = replace(sequences[0].request, answer_start=1)
    for _ in range(12):
        step = generator.sample(sequences, 3)
        logits = torch.tensor([[generator.gauss() for _ in range(20)] for _ in step])
        expected = logits.clone()
        for row, each in zip(expected, step, strict=True):
            settings = each.request.sampling
            for token in set(each.tokens):
                row[token] = row[token] / 1.3 if row[token] > 0 else row[token] * 1.3
            for token, count in Counter(each.answer).items():
                row[token] -= settings.presence_penalty + count * settings.frequency_penalty
        sampler.sample(logits := logits.to(kernels.device), step)
        torch.testing.assert_close(
            logits.cpu(),
            expected,
            atol=1e-6 * (backend == "triton"),
            rtol=1e-6 * (backend == "triton"),
        )
        for each in step:
            each.tokens += generator.choices(range(20), k=generator.choice([0, 1, 1, 3]))


def test_a_seeds_draws_are_those_of_earlier_releases():
    sequences = [sequence([0] * n, temperature=1, seed=seed) for seed, n in ((42, 3), (-7, 1000))]
    assert sample(torch.zeros(2, 4096), sequences).tolist() == [3549, 1644]
