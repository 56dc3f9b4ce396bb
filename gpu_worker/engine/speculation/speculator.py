"""Decides how many speculative tokens are worth verifying, and adds them to a step."""

from dataclasses import dataclass, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.core.sequence import Chunk, Sequence, sort_decodes_first
from gpu_worker.engine.options import MAX_SPECULATIVE_TOKENS
from gpu_worker.engine.request import URGENT

# A speculative token that is less likely than this to be accepted is not worth its Python work.
MIN_ACCEPTANCE_CHANCE = 0.2
# The counts of accepted and rejected speculative tokens decay by this factor from step to step, so
# a proposer whose tokens were rejected is eventually tried again.
DECAY = 0.95


class Proposer(Protocol):
    name: str
    # This is the cost of proposing one token, as a fraction of one step of the main model.
    cost: float

    def confidence(self, sequence: Sequence) -> int:
        """Return how far to trust a proposal for the sequence, or 0 to propose nothing.

        A confidence of n counts as if n proposed tokens had already been accepted.
        """

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Propose the next tokens of each sequence, up to the count that `wanted` gives for it."""


@dataclass
class AcceptanceRecord:
    """How often one proposer's recent tokens for one sequence were accepted and rejected."""

    accepted: float = 0
    rejected: float = 0

    def count_worthwhile(self, confidence: int, break_even: float) -> int:
        """Return how many tokens to propose, up to MAX_SPECULATIVE_TOKENS.

        The estimated chance that all of them are accepted must exceed both `break_even` and
        MIN_ACCEPTANCE_CHANCE.
        """
        accepted, chance = confidence + self.accepted, 1.0
        for count in range(MAX_SPECULATIVE_TOKENS):
            chance *= (accepted + count) / (accepted + count + self.rejected + 2)
            if chance <= max(break_even, MIN_ACCEPTANCE_CHANCE):
                return count
        return MAX_SPECULATIVE_TOKENS


class Speculator:
    def __init__(self, scheduler: Scheduler, proposers: list[Proposer]) -> None:
        """In each step, a sequence uses the first of `proposers` that proposes tokens for it."""
        self.proposers = proposers
        self._scheduler = scheduler
        self._records = {
            proposer: WeakKeyDictionary[Sequence, AcceptanceRecord]() for proposer in proposers
        }
        self._last_proposals: list[tuple[Sequence, AcceptanceRecord, int, list[int]]] = []

    def add_speculative_tokens(self, chunks: list[Chunk]) -> list[Chunk]:
        self._record_acceptance()
        limits, rows = self._scheduler.limits, sum(chunk.size for chunk in chunks)
        free_rows = limits.sampled_rows - rows
        # A step costs one unit per row (token), plus a fixed cost for reading the weights, which is
        # estimated as `urgent_tokens` units. A speculative token adds one row. That row pays off if
        # its chance of acceptance exceeds the tokens that the step already yields per unit of cost.
        break_even = rows / (rows + limits.urgent_tokens)
        candidates = self._candidates(chunks) if free_rows > 0 else []
        proposals: dict[Sequence, list[int]] = {}
        for proposer in self.proposers:
            wanted = self._allot(proposer, candidates, free_rows, break_even + proposer.cost)
            free_rows -= sum(wanted.values())
            for sequence, tokens in proposer.propose(wanted).items():
                proposals[sequence], record = tokens, self._records[proposer][sequence]
                self._last_proposals.append((sequence, record, len(sequence.tokens), tokens))
            candidates = [sequence for sequence in candidates if sequence not in proposals]
        return sort_decodes_first(
            [_with_speculative_tokens(chunk, proposals.get(chunk.sequence)) for chunk in chunks]
        )

    def _candidates(self, chunks: list[Chunk]) -> list[Sequence]:
        """Return the sequences that may get speculative tokens.

        If the step has urgent work, only urgent sequences may make the step longer.
        """
        is_urgent = bool(self._scheduler.token_budget.spent[URGENT])
        sequences = (chunk.sequence for chunk in chunks if chunk.samples)
        return [s for s in sequences if s.priority == URGENT or not is_urgent]

    def _allot(
        self, proposer: Proposer, sequences: list[Sequence], free_rows: int, break_even: float
    ) -> dict[Sequence, int]:
        """Decide how many speculative tokens each sequence gets, and reserve pages for them."""
        wanted = {}
        for sequence in sequences:
            record = self._records[proposer].setdefault(sequence, AcceptanceRecord())
            record.accepted, record.rejected = record.accepted * DECAY, record.rejected * DECAY
            confidence = proposer.confidence(sequence)
            count = confidence and min(free_rows, record.count_worthwhile(confidence, break_even))
            if count := count and self._scheduler.reserve_speculative(sequence, count):
                wanted[sequence], free_rows = count, free_rows - count
        return wanted

    def _record_acceptance(self) -> None:
        for sequence, record, length, tokens in self._last_proposals:
            kept = min(len(sequence.tokens) - length - 1, len(tokens))
            record.accepted += kept
            record.rejected += kept < len(tokens)
        self._last_proposals.clear()


def _with_speculative_tokens(chunk: Chunk, tokens: list[int] | None) -> Chunk:
    if not tokens:
        return chunk
    return replace(chunk, end=chunk.end + len(tokens), speculative_tokens=tuple(tokens))
