"""The sampler: penalties, logits processors, temperature, top-k, top-p, min-p, and a random draw.

Sampling runs on the device that holds the logits. On a GPU, the host does not wait for it. Each
sequence's settings and token counts stay in place from step to step.
"""

from hashlib import blake2b
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.request import Sampling
from gpu_worker.engine.sampling.logits_processors import needs_processors, process
from gpu_worker.engine.sampling.slot_table import Indices, SlotTable

# Each row holds a temperature (0 for greedy), top_k, top_p, min_p and a random draw in (0, 1].
Filters = NDArray[np.float32]
# Each row holds a row of logits, a row of counts, and repetition, presence and frequency penalties.
Penalties = NDArray[np.float64]

NO_PENALTIES = (1, 0, 0)
# A token's entry in the counts grows by these amounts, so it is 0 only if the token never occurred.
BEFORE_ANSWER, IN_ANSWER = 1, 2
DRAW_BYTES = 3


class SamplingKernels(Protocol):
    def sample(self, logits: Tensor, filters: Filters) -> Tensor:
        """Sample a token for each row of logits, by the rules of `torch_kernels.sample`."""

    def penalize(self, logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
        """Apply penalties in place, by the rules of `torch_kernels.penalize`."""


def filters_of(sampling: Sampling) -> tuple[float, ...]:
    temperature = 0 if sampling.is_greedy else sampling.temperature
    return temperature, min(sampling.top_k, 2**24), sampling.top_p, sampling.min_p, 1


class Sampler:
    def __init__(self, kernels: SamplingKernels, counts: Tensor) -> None:
        """`counts` is int32 memory on the device, with a row for each token that a step samples."""
        size = len(counts)
        self._kernels = kernels
        self._counts = counts
        self._slots = SlotTable(size)
        self._filters = np.zeros((size, 5), np.float32)
        self._penalties = np.zeros((size, 3))
        self._is_penalized, self._is_processed = np.zeros((2, size), bool)
        self._num_counted = np.zeros(size, np.intp)
        self._seeds = [blake2b()] * size

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """Sample one token for each row of float32 logits. The logits are changed in place."""
        slots, new = self._slots.assign([sequence.key for sequence in sequences])
        for row in new.tolist():
            self._begin(slots[row], sequences[row])
        lengths = np.array([len(sequence.tokens) for sequence in sequences], np.intp)
        if len(rows := self._is_penalized[slots].nonzero()[0]):
            own = slots[rows]
            self._count_new_tokens([sequences[row] for row in rows.tolist()], own, lengths[rows])
            penalties = np.column_stack([rows, own, self._penalties[own]])
            self._kernels.penalize(logits, self._counts, penalties)
        if processed := self._is_processed[slots].nonzero()[0].tolist():
            process(logits, {row: sequences[row] for row in processed})
        filters = self._filters[slots]
        if len(rows := filters[:, 0].nonzero()[0]):
            filters[rows, -1] = self._draw(slots[rows], lengths[rows])
        return self._kernels.sample(logits, filters)

    def _begin(self, slot: int, sequence: Sequence) -> None:
        s = sequence.request.sampling
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        self._filters[slot], self._penalties[slot] = filters_of(s), penalties
        self._is_penalized[slot] = penalties != NO_PENALTIES
        self._is_processed[slot] = needs_processors(sequence)
        self._num_counted[slot] = 0
        self._seeds[slot] = blake2b(b"%d:" % s.seed, digest_size=DRAW_BYTES)

    def _count_new_tokens(
        self, sequences: list[Sequence], slots: Indices, lengths: Indices
    ) -> None:
        counted, vocab_size = self._num_counted[slots], self._counts.shape[1]
        self._num_counted[slots] = lengths
        # Most sequences have gained just one token. The others are new, or had tokens forced.
        has_one = (lengths - counted == 1) & (counted > 0)
        latest = np.array([sequence.tokens[-1] for sequence in sequences])
        in_answers, before_answers = [(slots * vocab_size + latest)[has_one]], []
        for row in np.flatnonzero(~has_one).tolist():
            sequence, first = sequences[row], counted[row]
            cells = slots[row] * vocab_size + np.array(sequence.tokens[first:], np.intp)
            before = max(sequence.answer_position - first, 0)
            in_answers.append(cells[before:])
            before_answers.append(cells[:before])
        device, counts = self._counts.device, self._counts.view(-1)
        if len(fresh := slots[counted == 0]):
            self._counts.index_fill_(0, upload(fresh, device), 0)
            counts.index_fill_(0, upload(np.concatenate(before_answers), device), BEFORE_ANSWER)
        added = upload(np.concatenate(in_answers), device)
        counts.index_add_(0, added, torch.full_like(added, IN_ANSWER, dtype=torch.int32))

    def _draw(self, slots: Indices, positions: Indices) -> NDArray[np.floating[Any]]:
        """Return random numbers in (0, 1] that each depend only on a seed and a position.

        So neither batching nor preemption changes a request's random numbers.
        """
        seeds, digests = self._seeds, [b""]
        for slot, position in zip(slots.tolist(), positions.tolist(), strict=True):
            hasher = seeds[slot].copy()
            hasher.update(b"%d" % position)
            digests.append(hasher.digest())
        # A zero byte before each digest makes it a 32-bit number.
        numbers = np.frombuffer(b"\0".join(digests), ">u4").astype(np.float32)
        return (numbers + 1) / 2**24
