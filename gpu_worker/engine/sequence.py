"""A request while the engine works on it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpu_worker.engine.request import FinishReason, Request


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    arrival: int
    max_length: int
    tokens: list[int]  # the prompt, then what has been generated
    pending: int = 0  # further tokens that a step samples, and that are not known yet
    computed_tokens: int = 0  # how many tokens have their keys and values in `pages`
    cached_tokens: int | None = None  # found in the prefix cache when first admitted
    safe_until: int = 0  # the length up to which no admission may take its pages
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return self.request.priority

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def is_safe(self) -> bool:
        return self.length < self.safe_until

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.pending -= 1
        if token in self.request.end_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens `start:end` of a sequence, to be computed in this step."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so a new one follows
    guesses: tuple[int, ...] = ()  # they stand for its last tokens, and a new one follows each

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def ends_pending(self) -> bool:
        return self.end - len(self.guesses) > len(self.sequence.tokens)


def decodes_first(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The order that backends want."""
    return sorted(chunks, key=lambda chunk: chunk.size > 1)


def sampling(chunks: list[Chunk]) -> list[Sequence]:
    """What each row of a step's logits follows: a sequence, or a copy that ends in guesses."""
    rows = []
    for chunk in chunks:
        if chunk.samples:
            rows.append(sequence := chunk.sequence)
            for guess in chunk.guesses:
                rows.append(sequence := replace(sequence, tokens=[*sequence.tokens, guess]))
    return rows
