"""What is kept of an unfinished answer, so that another worker can go on with it.

They are stored as JSON arrays, so fields may only be added at the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from jobs.job import Json


class Progress(NamedTuple):
    """Some tokens of one choice."""

    choice: int
    tokens: list[int]
    logprobs: Sequence[Any] = ()
    finish_reason: str | None = None


class Checkpoint(NamedTuple):
    weights: str  # their fingerprint
    seed: int
    progress: list[Progress]  # in order, where a choice has several

    @classmethod
    def read(cls, stored: list[Any]) -> Self:
        weights, seed, progress = stored
        if progress and isinstance(progress[0], int):  # the tokens of an only choice
            progress = [[0, progress]]
        return cls(weights, seed, [Progress(*each) for each in progress])


class Delta(NamedTuple):
    """A piece of a streamed answer. It is stored before anyone sees it, with what it adds."""

    number: int  # from 1
    content: Json
    checkpoint: Checkpoint
