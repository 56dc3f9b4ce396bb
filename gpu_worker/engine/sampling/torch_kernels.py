"""The sampler's kernels in plain torch. They define what the CPU and GPU kernels must compute."""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.sampling.sampler import IN_ANSWER, Filters, Penalties


def penalize(logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
    """Apply the penalties to the tokens that have occurred.

    The repetition penalty also covers the prompt, as in transformers. The presence and frequency
    penalties count only the answer, as OpenAI's do.
    """
    table = upload(penalties, logits.device)
    rows, slots = table[:, :2].long().unbind(1)
    repetition, presence, frequency = table[:, 2:].split(1, dim=1)
    values, seen, factors = logits[rows], counts[slots], repetition.float()
    values = torch.where(
        seen > 0, torch.where(values > 0, values / factors, values * factors), values
    )
    amounts = (presence + seen // IN_ANSWER * frequency).float()
    logits[rows] = torch.where(seen >= IN_ANSWER, values - amounts, values)


def sample(logits: Tensor, filters: Filters) -> Tensor:
    """Sample a token for each row.

    The token is the first, in order of id, at which the cumulative probability (after filtering
    and renormalising) reaches the row's draw. A greedy row gets its likeliest token.
    """
    tokens = logits.argmax(-1)
    if len(rows := np.flatnonzero(filters[:, 0])):
        index, draws = upload(rows, logits.device), upload(filters[rows, -1:], logits.device)
        mass = _cumulative_sums(distribution(logits[index], filters[rows]))
        tokens[index] = _first_reaching(mass, mass[:, -1:], draws).squeeze(-1)
    return tokens


def distribution(logits: Tensor, filters: Filters) -> Tensor:
    """Return each token's probability, or 0 if a filter drops it. Rows are not renormalised."""
    table = upload(filters, logits.device)
    probabilities = (logits / table[:, :1]).softmax(-1)
    _, top_k, top_p, min_p, _ = filters.T
    if len(rows := np.flatnonzero((top_k > 0) | (top_p < 1) | (min_p > 0))):
        index = upload(rows, logits.device)
        filtered = probabilities[index]
        lowest = _lowest_kept(filtered, table[index])
        probabilities[index] = filtered.masked_fill_(filtered < lowest, 0)
    return probabilities


def _lowest_kept(probabilities: Tensor, table: Tensor) -> Tensor:
    _, top_k, top_p, min_p, _ = table.split(1, dim=1)
    vocab_size = probabilities.shape[-1]
    ranked = probabilities.sort(descending=True).values
    mass = _cumulative_sums(ranked.clone())
    kept = torch.where(top_k > 0, top_k, vocab_size).clamp_(max=vocab_size).long()
    # As in transformers, tokens that tie with the kth are kept too.
    kept = (ranked >= ranked.gather(-1, kept - 1)).sum(-1, keepdim=True).clamp_(min=1)
    last_kept = _first_reaching(mass, mass.gather(-1, kept - 1), top_p)
    return ranked.gather(-1, last_kept).maximum(ranked[:, :1] * min_p)


def _cumulative_sums(probabilities: Tensor) -> Tensor:
    """Return cumulative sums in fixed point, overwriting `probabilities`.

    A GPU adds in no fixed order, so floating-point sums would make seeded sampling irreproducible.
    """
    return probabilities.mul_(2**30).int().cumsum_(-1)


def _first_reaching(mass: Tensor, total: Tensor, share: Tensor) -> Tensor:
    found = torch.searchsorted(mass, (total.double() * share).ceil().int())
    # Clamp the index. Otherwise a row of NaNs could give one out of range, and fail the whole step.
    return found.clamp_(max=mass.shape[-1] - 1)
