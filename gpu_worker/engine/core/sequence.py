"""Sequences (the state of requests in the scheduler), and the chunks of them that steps compute."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.request import Logprobs, Request


@dataclass(slots=True, eq=False)
class HeldPages:
    """The KV cache pages that a sequence holds, from an admission until it ends or is preempted."""

    # Each group of layers has a page table, in which entry i is for the ith page of tokens.
    tables: list[list[int]] = field(default_factory=list)
    # Every table has pages for the tokens before this position.
    capacity: int = 0
    # The tables hold no page that lies wholly behind the window of the token at this position.
    window_end: int = 0
    # This is the slot of the sequence's recurrent states, if the model has any.
    state: int = 0
    # A snapshot of those states is due after each of these numbers of tokens.
    snapshots: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.tables)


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
    pages: HeldPages = field(default_factory=HeldPages)
    page_hashes: list[bytes] = field(default_factory=list)
    constraint: Constraint | None = None
    # These are the request's images, as the vision tower has encoded them.
    images: list[Any] = field(default_factory=list)
    # The tokens of each of these spans all see each other, so no chunk may end inside one.
    whole_spans: list[range] = field(default_factory=list)
    # If the prompt's logprobs are requested, this many of them have been scheduled so far.
    num_scored_tokens: int = 0
    # The prompt's logprobs wait here until they are sent with the first output.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    # This is false once the sequence has finished or been removed.
    is_active: bool = True
    # The sampler keeps state under this key, so a copy with other tokens needs a new key.
    key: object = field(default_factory=object)
    priority: int = field(init=False)

    def __post_init__(self) -> None:
        self.priority = self.request.priority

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
        return range(request.scored_from + self.num_scored_tokens, end)

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def answer_position(self) -> int:
        """Return where the answer begins: after the prompt, and any reasoning that has ended."""
        return len(self.request.prompt) + (self.request.answer_start or 0)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.answer_position :]

    def attach(self, images: Iterable[Any]) -> None:
        """Keep the request's encoded images, whose `whole_spans` count from their own start."""
        for image, encoded in zip(self.request.images, images, strict=True):
            self.images.append(encoded)
            for span in encoded.whole_spans:
                self.whole_spans.append(range(image.start + span.start, image.start + span.stop))

    def with_tokens(self, tokens: list[int]) -> "Sequence":
        return replace(self, tokens=tokens, key=object())


@dataclass(slots=True)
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


def sort_decodes_first(chunks: list[Chunk]) -> list[Chunk]:
    """Put single-token chunks first and fresh prefills last, as the GPU backends require."""
    longer = [chunk for chunk in chunks if chunk.end - chunk.start > 1]
    if not longer:
        return chunks
    longer.sort(key=lambda chunk: chunk.start == 0)
    return [chunk for chunk in chunks if chunk.end - chunk.start == 1] + longer


def sequences_to_sample(chunks: list[Chunk]) -> list[Sequence]:
    """Return, for each token that the step samples, the sequence that the token continues.

    A token sampled after speculative tokens gets a copy of its sequence with those tokens appended.
    """
    rows = []
    for chunk in chunks:
        if chunk.samples:
            rows.append(sequence := chunk.sequence)
            for token in chunk.speculative_tokens:
                rows.append(sequence := sequence.with_tokens([*sequence.tokens, token]))
    return rows
