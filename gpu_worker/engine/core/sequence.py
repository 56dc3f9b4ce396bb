"""A request while the engine works on it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.request import FinishReason, Logprobs, Request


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
    constraint: Constraint | None = None
    scored_tokens: int = 0  # of the prompt, whose logits have gone to score the tokens after them
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # until they are reported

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
    def unscored(self) -> range:
        request = self.request
        return range(self.scored_tokens, len(request.prompt) - 1 if request.scores_prompt else 0)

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
    scored: range = range(0)  # the positions whose logits score the next token of the prompt

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def num_samples(self) -> int:
        return 1 + len(self.guesses) if self.samples else 0

    @property
    def ends_pending(self) -> bool:
        return self.end - len(self.guesses) > len(self.sequence.tokens)


def decodes_first(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The order that backends want."""
    return sorted(chunks, key=lambda chunk: chunk.size > 1)


def sampling(chunks: list[Chunk]) -> list[Sequence]:
    """What each token that a step samples follows: a sequence, or a copy that ends in guesses."""
    rows = []
    for chunk in chunks:
        if chunk.samples:
            rows.append(sequence := chunk.sequence)
            for guess in chunk.guesses:
                rows.append(sequence := replace(sequence, tokens=[*sequence.tokens, guess]))
    return rows
