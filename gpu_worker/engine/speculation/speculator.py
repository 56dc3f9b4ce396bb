"""Decides how many tokens are worth guessing, and adds them to a step."""

from dataclasses import dataclass, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.core.sequence import Chunk, Sequence, decodes_first
from gpu_worker.engine.options import MAX_SPECULATIVE_TOKENS
from gpu_worker.engine.request import URGENT

LEAST_CHANCE = 0.2  # a guess also costs Python's time, and on a GPU the step's graph
MEMORY = 0.95  # what a step leaves of a record, so that a guesser that missed gets another try


class Proposer(Protocol):
    name: str
    cost: float  # of one guess, in steps of the model

    def confidence(self, sequence: Sequence) -> int:
        """As a number of recent hits, or 0 if it has nothing to offer."""

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens to follow each sequence."""


@dataclass
class AcceptanceRecord:
    """How one guesser has lately done on one sequence."""

    hits: float = 0
    misses: float = 0

    def worthwhile(self, confidence: int, break_even: float) -> int:
        """How many guesses in a row are likelier than `break_even` to be kept."""
        hits, chance = confidence + self.hits, 1.0
        for count in range(MAX_SPECULATIVE_TOKENS):
            chance *= (hits + count) / (hits + count + self.misses + 2)
            if chance <= max(break_even, LEAST_CHANCE):
                return count
        return MAX_SPECULATIVE_TOKENS


class Speculator:
    def __init__(self, scheduler: Scheduler, guessers: list[Proposer]) -> None:
        """For each sequence, the first guesser that is worth asking is asked."""
        self.guessers = guessers
        self._scheduler = scheduler
        self._records = {
            guesser: WeakKeyDictionary[Sequence, AcceptanceRecord]() for guesser in guessers
        }
        self._unchecked: list[tuple[Sequence, AcceptanceRecord, int, list[int]]] = []

    def extend(self, chunks: list[Chunk]) -> list[Chunk]:
        self._check_last_guesses()
        limits, rows = self._scheduler.limits, sum(chunk.size for chunk in chunks)
        room = limits.sampled_rows - rows
        # A step costs its rows, plus `urgent_tokens` more for reading the weights. A guess is one
        # more row, so it must be as likely to give a token as the step's rows are for their cost.
        break_even = rows / (rows + limits.urgent_tokens)
        candidates = self._candidates(chunks) if room > 0 else []
        guesses: dict[Sequence, list[int]] = {}
        for guesser in self.guessers:
            wanted = self._allot(guesser, candidates, room, break_even + guesser.cost)
            room -= sum(wanted.values())
            for sequence, tokens in guesser.guess(wanted).items():
                guesses[sequence], record = tokens, self._records[guesser][sequence]
                self._unchecked.append((sequence, record, len(sequence.tokens), tokens))
            candidates = [sequence for sequence in candidates if sequence not in guesses]
        return decodes_first(_with_guesses(chunk, guesses.get(chunk.sequence)) for chunk in chunks)

    def _candidates(self, chunks: list[Chunk]) -> list[Sequence]:
        """A step with urgent work is made longer for that work alone."""
        is_urgent = bool(self._scheduler.turns.spent[URGENT])
        sequences = (chunk.sequence for chunk in chunks if chunk.samples)
        return [s for s in sequences if s.priority == URGENT or not is_urgent]

    def _allot(
        self, guesser: Proposer, sequences: list[Sequence], room: int, break_even: float
    ) -> dict[Sequence, int]:
        """How many guesses each is to get. Their pages are reserved."""
        wanted = {}
        for sequence in sequences:
            record = self._records[guesser].setdefault(sequence, AcceptanceRecord())
            record.hits, record.misses = record.hits * MEMORY, record.misses * MEMORY
            confidence = guesser.confidence(sequence)
            count = confidence and min(room, record.worthwhile(confidence, break_even))
            if count := count and self._scheduler.reserve(sequence, count):
                wanted[sequence], room = count, room - count
        return wanted

    def _check_last_guesses(self) -> None:
        for sequence, record, length, guesses in self._unchecked:
            kept = min(len(sequence.tokens) - length - 1, len(guesses))
            record.hits += kept
            record.misses += kept < len(guesses)
        self._unchecked.clear()


def _with_guesses(chunk: Chunk, guesses: list[int] | None) -> Chunk:
    if not guesses:
        return chunk
    return replace(chunk, end=chunk.end + len(guesses), guesses=tuple(guesses))
