"""Sequences (the state of requests in the scheduler), and the chunks of them that steps compute."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.request import FinishReason, Logprobs, Request


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    arrival: int
    max_length: int
    # The tokens are the prompt followed by the answer so far.
    tokens: list[int]
    # This many more tokens are being sampled by scheduled steps, and are not known yet.
    num_pending_tokens: int = 0
    # This many tokens have their keys and values in `pages`, once the scheduled steps have run.
    num_computed_tokens: int = 0
    # This many prompt tokens were found in the prefix cache at the first admission.
    num_cached_tokens: int | None = None
    # Until the sequence has this length, it is not preempted to admit another sequence.
    protected_until: int = 0
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    constraint: Constraint | None = None
    # If the prompt's logprobs are requested, this many of them have been scheduled so far.
    num_scored_tokens: int = 0
    # The prompt's logprobs wait here until they are sent with the first output.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return self.request.priority

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_pending_tokens

    @property
    def is_protected(self) -> bool:
        return self.length < self.protected_until

    @property
    def unscored(self) -> range:
        """Return the prompt positions whose logits are still needed for the prompt's logprobs."""
        request = self.request
        end = len(request.prompt) - 1 if request.scores_prompt else 0
        return range(self.num_scored_tokens, end)

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def answer(self) -> list[int]:
        """Return the generated tokens, without any reasoning that has ended."""
        return self.tokens[len(self.request.prompt) + (self.request.answer_start or 0) :]

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.num_pending_tokens -= 1
        if token in self.request.end_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens `start:end` of a sequence, which one step computes."""

    sequence: Sequence
    start: int
    end: int
    # This is true if the chunk reaches the sequence's last token, so the step samples a new one.
    samples: bool
    # Speculative tokens fill the chunk's last positions. A token is also sampled after each.
    speculative_tokens: tuple[int, ...] = ()
    # The logits at these positions give the logprob of the prompt's next token.
    scored: range = range(0)

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def num_samples(self) -> int:
        return 1 + len(self.speculative_tokens) if self.samples else 0

    @property
    def ends_pending(self) -> bool:
        """Return whether the chunk's last token is still being sampled by the previous step."""
        return self.end - len(self.speculative_tokens) > len(self.sequence.tokens)


def sort_decodes_first(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Put single-token chunks before longer chunks, as the GPU attention backends require."""
    return sorted(chunks, key=lambda chunk: chunk.size > 1)


def sequences_to_sample(chunks: list[Chunk]) -> list[Sequence]:
    """Return, for each token that the step samples, the sequence that the token continues.

    A token sampled after speculative tokens gets a copy of its sequence with those tokens appended.
    """
    rows = []
    for chunk in chunks:
        if chunk.samples:
            rows.append(sequence := chunk.sequence)
            for token in chunk.speculative_tokens:
                rows.append(sequence := replace(sequence, tokens=[*sequence.tokens, token]))
    return rows
