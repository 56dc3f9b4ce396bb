"""One attempt at a job: what a worker claims, what it saves on the way, and how it ends.

Checkpoints are stored as JSON arrays, so the order of their fields must not change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from jobs.model.job import Json, Tier


class Attempt(NamedTuple):
    """One run of a job. Only the job's latest attempt may store a result."""

    job_id: str
    number: int


class ChoiceProgress(NamedTuple):
    """Consecutive tokens that have been generated for one choice of an answer."""

    choice: int
    tokens: list[int]
    logprobs: Sequence[Any] = ()
    finish_reason: str | None = None
    # This many of the tokens are reasoning. They come first, and have no logprobs. It is None in
    # the checkpoints of the first release.
    num_reasoning_tokens: int | None = None


class Checkpoint(NamedTuple):
    """The saved part of an unfinished answer, from which another worker can resume it."""

    weights: str  # This is the fingerprint of the weights that generated the tokens.
    seed: int
    progress: list[ChoiceProgress]  # A choice may have several entries, which are in order.

    @classmethod
    def read(cls, stored: list[Any]) -> Self:
        weights, seed, progress = stored
        # An older format stored the tokens of a single choice as a flat list.
        if progress and isinstance(progress[0], int):
            progress = [[0, progress]]
        return cls(weights, seed, [ChoiceProgress(*each) for each in progress])


class Delta(NamedTuple):
    """A piece of a streamed answer, with a checkpoint of only the tokens that it adds.

    A delta is stored before any client sees it.
    """

    number: int  # The first delta of a job has the number 1.
    content: Json
    checkpoint: Checkpoint


@dataclass(frozen=True, slots=True)
class Claim:
    """A job that a worker has claimed, with everything that the worker needs to run it."""

    attempt: Attempt
    tenant: str
    endpoint: str
    tier: Tier
    body: Json
    crashes: int = 0
    checkpoint: Checkpoint | None = None
    estimated_tokens: int = 0
    prefix: str = ""  # See `Estimate.prefix`.
    via: str | None = None  # See `jobs/model/via.py`.
    has_fallback: bool = False
    created_at: float = 0
    body_bytes: int = 0
    num_deltas: int = 0  # Earlier attempts have streamed this many pieces of the answer.

    def after_streaming(self, streamed: list[Checkpoint]) -> Self:
        """Return a claim that resumes after the pieces already streamed, given their checkpoints.

        A streamed answer must continue from exactly the text that its clients may have seen.
        """
        if not streamed:
            return self
        whole = streamed[0]._replace(progress=[p for delta in streamed for p in delta.progress])
        return replace(self, checkpoint=whole, num_deltas=len(streamed))


class TokenTimes(NamedTuple):
    """The seconds from a job's claim to its first token, and the mean seconds per later token."""

    first_token: float
    per_token: float | None


@dataclass(frozen=True, slots=True)
class Outcome:
    """The end of an attempt, which has either a result or an error."""

    attempt: Attempt
    result: Json | None = None
    error: Json | None = None
    token_times: TokenTimes | None = None
