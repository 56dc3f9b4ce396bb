"""Turns a batch of logits into tokens: penalties, temperature, top-k, top-p, min-p, then a draw."""

from collections import Counter
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.request import Sampling
from gpu_worker.engine.sequence import Sequence

GREEDY_BELOW = 1e-5  # a smaller temperature would only overflow


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """One token for each row of float32 logits, which are changed in place."""
    for row, sequence in enumerate(sequences):
        _penalize(logits, row, sequence)
    # NumPy's argmax and sort are vectorised, and many times faster than torch's on a CPU.
    tokens = torch.from_numpy(logits.numpy().argmax(-1))
    rows = [i for i, s in enumerate(sequences) if s.request.sampling.temperature >= GREEDY_BELOW]
    if rows:
        drawing = [sequences[row] for row in rows]
        probabilities = distribution(logits[rows], [s.request.sampling for s in drawing])
        draws = [uniform(s.request.sampling.seed, len(s.tokens)) for s in drawing]
        tokens[rows] = _invert(probabilities, _column(draws))
    return tokens.tolist()


def uniform(seed: int, position: int) -> float:
    """A draw in (0, 1] that depends on nothing else, so no neighbour or preemption shifts it."""
    digest = blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return (int.from_bytes(digest) + 1) / 2**24


def distribution(logits: Tensor, settings: list[Sampling]) -> Tensor:
    """Each token's probability, or 0 where a filter drops it. Rows are not renormalised."""
    probabilities = (logits / _column([s.temperature for s in settings])).softmax(-1)
    rows = [i for i, s in enumerate(settings) if s.top_k or s.top_p < 1 or s.min_p]
    if rows:
        filtered = probabilities[rows]
        lowest = _lowest_kept(filtered, [settings[row] for row in rows])
        probabilities[rows] = filtered.masked_fill_(filtered < lowest, 0)
    return probabilities


def _lowest_kept(probabilities: Tensor, settings: list[Sampling]) -> Tensor:
    vocab_size = probabilities.shape[-1]
    ranked = torch.from_numpy(np.sort(probabilities.numpy())).flip(-1)
    mass = ranked.cumsum(-1)
    last_of_top_k = torch.tensor([[min(s.top_k or vocab_size, vocab_size) - 1] for s in settings])
    wanted_mass = mass.gather(-1, last_of_top_k) * _column([s.top_p for s in settings])
    last_kept = torch.searchsorted(mass, wanted_mass).minimum(last_of_top_k)
    return ranked.gather(-1, last_kept).maximum(
        ranked[:, :1] * _column([s.min_p for s in settings])
    )


def _invert(probabilities: Tensor, draws: Tensor) -> Tensor:
    """The first token whose running total reaches its draw: never one of probability 0."""
    mass = probabilities.cumsum_(-1)
    tokens = torch.searchsorted(mass, draws * mass[:, -1:]).squeeze(-1)
    return tokens.clamp_(max=mass.shape[-1] - 1)  # a row of NaNs must not fail its neighbours


def _penalize(logits: Tensor, row: int, sequence: Sequence) -> None:
    """Repetition counts the prompt, as in transformers; the other two do not, as in OpenAI's."""
    settings = sequence.request.sampling
    if (penalty := settings.repetition_penalty) != 1:
        seen = torch.tensor(list(set(sequence.tokens)))
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (settings.presence_penalty or settings.frequency_penalty) and sequence.generated:
        counts = Counter(sequence.generated)
        frequency = torch.tensor(list(counts.values())) * settings.frequency_penalty
        logits[row, list(counts)] -= frequency + settings.presence_penalty


def _column(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).unsqueeze(-1)
