"""The sampler: logits processors, temperature, top-k, top-p, min-p, and then a random draw.

Sampling runs on the device that holds the logits. On a GPU, the host does not wait for it.
"""

from collections.abc import Callable
from hashlib import blake2b

import torch
from torch import Tensor

from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.hardware.transfer import column, indices
from gpu_worker.engine.request import Sampling
from gpu_worker.engine.sampling.logits_processors import PROCESSORS

SamplingKernel = Callable[[Tensor, list[Sampling], list[float]], Tensor]


def sample(logits: Tensor, sequences: list[Sequence], kernel: SamplingKernel) -> Tensor:
    """Sample one token for each row of float32 logits. The logits are changed in place."""
    for process in PROCESSORS:
        process(logits, sequences)
    settings = [sequence.request.sampling for sequence in sequences]
    draws = [
        1 if setting.is_greedy else uniform(setting.seed, len(sequence.tokens))
        for setting, sequence in zip(settings, sequences, strict=True)
    ]
    return kernel(logits, settings, draws)


def sample_with_draws(logits: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
    """Sample a token for each row, using the row's draw, which is a random number in (0, 1].

    The token is the first, in order of id, at which the cumulative probability (after filtering
    and renormalising) reaches the draw. A greedy row ignores its draw and gets its likeliest token.
    """
    tokens = logits.argmax(-1)
    if rows := [row for row, setting in enumerate(settings) if not setting.is_greedy]:
        index = indices(rows, logits)
        mass = _cumulative_sums(distribution(logits[index], [settings[row] for row in rows]))
        shares = column((draws[row] for row in rows), logits)
        tokens[index] = _first_reaching(mass, mass[:, -1:], shares).squeeze(-1)
    return tokens


def uniform(seed: int, position: int) -> float:
    """Return a random number in (0, 1] that depends only on the seed and the position.

    So neither batching nor preemption changes a request's random numbers.
    """
    digest = blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return (int.from_bytes(digest) + 1) / 2**24


def distribution(logits: Tensor, settings: list[Sampling]) -> Tensor:
    """Return each token's probability, or 0 if a filter drops it. Rows are not renormalised."""
    probabilities = (logits / column((s.temperature for s in settings), logits)).softmax(-1)
    rows = [i for i, s in enumerate(settings) if s.top_k or s.top_p < 1 or s.min_p]
    if rows:
        index = indices(rows, logits)
        filtered = probabilities[index]
        lowest = _lowest_kept(filtered, [settings[row] for row in rows])
        probabilities[index] = filtered.masked_fill_(filtered < lowest, 0)
    return probabilities


def _lowest_kept(probabilities: Tensor, settings: list[Sampling]) -> Tensor:
    vocab_size = probabilities.shape[-1]
    ranked = probabilities.sort(descending=True).values
    mass = _cumulative_sums(ranked.clone())
    top_k = indices((min(s.top_k or vocab_size, vocab_size) for s in settings), mass)
    mass_of_top_k = mass.gather(-1, top_k.unsqueeze(-1) - 1)
    last_kept = _first_reaching(mass, mass_of_top_k, column((s.top_p for s in settings), mass))
    floor = ranked[:, :1] * column((s.min_p for s in settings), mass)
    return ranked.gather(-1, last_kept).maximum(floor)


def _cumulative_sums(probabilities: Tensor) -> Tensor:
    """Return cumulative sums in fixed point, overwriting `probabilities`.

    A GPU adds in no fixed order, so floating-point sums would make seeded sampling irreproducible.
    """
    return probabilities.mul_(2**30).int().cumsum_(-1)


def _first_reaching(mass: Tensor, total: Tensor, share: Tensor) -> Tensor:
    found = torch.searchsorted(mass, (total.double() * share).ceil().int())
    # Clamp the index. Otherwise a row of NaNs could give one out of range, and fail the whole step.
    return found.clamp_(max=mass.shape[-1] - 1)
