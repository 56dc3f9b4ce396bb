"""Splits a sequence of jobs into groups. Each group is published as one broker message."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jobs.model.estimate import shared_tokens
from jobs.model.limits import GROUP_BYTES

# At most this many jobs are grouped for the sake of a shared prompt prefix, so that the rest spread
# over the fleet. A fast queue may use larger groups to save broker messages (see `Window.group`).
MAX_PREFIX_GROUP = 16
# Jobs are worth grouping for a shared prompt prefix while their other tokens, added together, are
# at most this many times the length of that prefix.
MAX_UNSHARED_RATIO = 10


class Candidate(NamedTuple):
    id: str
    tokens: int
    prefix: str
    digest: str | None  # The digest is set if the response cache may answer the job.
    batch_id: str | None
    tenant: str
    model: str
    body_bytes: int = 0


def split_into_groups(
    candidates: Iterator[Candidate], least: int, most: int
) -> Iterator[list[Candidate]]:
    """Yield groups of `least` to `most` jobs, split where neighbours share the fewest tokens.

    The last group may be smaller than `least`, and so may one that has reached GROUP_BYTES.
    """
    pending: list[Candidate] = []
    pending_bytes = 0
    # `overlaps[i]` is the number of prefix tokens that `pending[i]` shares with the next job.
    overlaps: list[int] = []
    for candidate in candidates:
        if pending:
            overlaps.append(shared_tokens(pending[-1].prefix, candidate.prefix))
        pending.append(candidate)
        pending_bytes += candidate.body_bytes
        while len(pending) > least and (
            len(pending) > most or not _is_worth_joining(pending, overlaps)
        ):
            size = min(range(least, len(pending)), key=lambda size: (overlaps[size - 1], -size))
            yield pending[:size]
            pending, overlaps = pending[size:], overlaps[size:]
            pending_bytes = total_bytes(pending)
        if pending_bytes >= GROUP_BYTES:
            yield pending
            pending, overlaps, pending_bytes = [], [], 0
    if pending:
        yield pending


def total_bytes(jobs: Iterable[Candidate]) -> int:
    return sum(job.body_bytes for job in jobs)


def _is_worth_joining(jobs: list[Candidate], overlaps: list[int]) -> bool:
    shared = min(overlaps)
    return sum(job.tokens - shared for job in jobs) <= MAX_UNSHARED_RATIO * shared
