"""Turns a batch of logits into tokens: penalties, temperature, top-k, top-p, min-p, then a draw.

It runs where the logits are, and reads nothing back from there.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.request import Sampling
from gpu_worker.engine.sequence import Sequence
from gpu_worker.engine.transfer import upload

Choose = Callable[[Tensor, list[Sampling], list[float]], Tensor]


def sample(logits: Tensor, sequences: list[Sequence], choose: Choose) -> Tensor:
    """One token for each row of float32 logits, which are changed in place."""
    _penalize_repetition(logits, sequences)
    _penalize_frequency(logits, sequences)
    settings = [sequence.request.sampling for sequence in sequences]
    draws = [
        1 if setting.is_greedy else uniform(setting.seed, len(sequence.tokens))
        for setting, sequence in zip(settings, sequences, strict=True)
    ]
    return choose(logits, settings, draws)


def choose(logits: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
    """In each row, the first token whose running total of probability reaches the draw."""
    tokens = logits.argmax(-1)
    if rows := [row for row, setting in enumerate(settings) if not setting.is_greedy]:
        index = _indices(rows, logits)
        mass = _running_totals(distribution(logits[index], [settings[row] for row in rows]))
        shares = _column((draws[row] for row in rows), logits)
        tokens[index] = _first_reaching(mass, mass[:, -1:], shares).squeeze(-1)
    return tokens


def uniform(seed: int, position: int) -> float:
    """A draw in (0, 1] that depends on nothing else, so no neighbour or preemption shifts it."""
    digest = blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return (int.from_bytes(digest) + 1) / 2**24


def distribution(logits: Tensor, settings: list[Sampling]) -> Tensor:
    """Each token's probability, or 0 where a filter drops it. Rows are not renormalised."""
    probabilities = (logits / _column((s.temperature for s in settings), logits)).softmax(-1)
    rows = [i for i, s in enumerate(settings) if s.top_k or s.top_p < 1 or s.min_p]
    if rows:
        index = _indices(rows, logits)
        filtered = probabilities[index]
        lowest = _lowest_kept(filtered, [settings[row] for row in rows])
        probabilities[index] = filtered.masked_fill_(filtered < lowest, 0)
    return probabilities


def _lowest_kept(probabilities: Tensor, settings: list[Sampling]) -> Tensor:
    vocab_size = probabilities.shape[-1]
    ranked = probabilities.sort(descending=True).values
    mass = _running_totals(ranked.clone())
    top_k = _indices((min(s.top_k or vocab_size, vocab_size) for s in settings), mass)
    mass_of_top_k = mass.gather(-1, top_k.unsqueeze(-1) - 1)
    last_kept = _first_reaching(mass, mass_of_top_k, _column((s.top_p for s in settings), mass))
    floor = ranked[:, :1] * _column((s.min_p for s in settings), mass)
    return ranked.gather(-1, last_kept).maximum(floor)


def _running_totals(probabilities: Tensor) -> Tensor:
    """In fixed point: a GPU adds in no fixed order, and with floats a seed would not hold."""
    return probabilities.mul_(2**30).int().cumsum_(-1)


def _first_reaching(mass: Tensor, total: Tensor, share: Tensor) -> Tensor:
    found = torch.searchsorted(mass, (total.double() * share).ceil().int())
    return found.clamp_(max=mass.shape[-1] - 1)  # a row of NaNs must not fail its neighbours


def _penalize_repetition(logits: Tensor, sequences: list[Sequence]) -> None:
    """It counts the prompt too, as in transformers."""
    penalties = {
        row: dict.fromkeys(sequence.tokens, penalty)
        for row, sequence in enumerate(sequences)
        if (penalty := sequence.request.sampling.repetition_penalty) != 1
    }
    if penalties:
        places, factors = _scatter(penalties, logits)
        values = logits[places]
        logits[places] = torch.where(values > 0, values / factors, values * factors)


def _penalize_frequency(logits: Tensor, sequences: list[Sequence]) -> None:
    """These count the answer alone, as in OpenAI's."""
    penalties = {}
    for row, sequence in enumerate(sequences):
        settings = sequence.request.sampling
        if settings.presence_penalty or settings.frequency_penalty:
            penalties[row] = {
                token: settings.presence_penalty + count * settings.frequency_penalty
                for token, count in Counter(sequence.generated).items()
            }
    if penalties:
        places, amounts = _scatter(penalties, logits)
        logits[places] -= amounts


def _scatter(
    by_row: dict[int, dict[int, float]], logits: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The rows and tokens as an index into the logits, and the value for each."""
    rows = upload(np.repeat(list(by_row), [len(row) for row in by_row.values()]), logits.device)
    tokens = _indices((token for row in by_row.values() for token in row), logits)
    values = _column((value for row in by_row.values() for value in row.values()), logits)
    return (rows, tokens), values.squeeze(-1)


def _indices(values: Iterable[int], beside: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.int64), beside.device)


def _column(values: Iterable[float], beside: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.float32), beside.device).unsqueeze(-1)
