"""Cuts a line of jobs into messages, each of which reaches one worker."""

from collections.abc import Iterator
from typing import NamedTuple

from jobs.model.estimate import shared_tokens

MAX_PREFIX_GROUP = 16  # so that a larger group spreads over the fleet
WORTH = 10  # a prefix holds together jobs whose other tokens are up to this many times its own


class Candidate(NamedTuple):
    id: str
    tokens: int
    prefix: str
    digest: str | None  # if it may be answered from the response cache
    batch_id: str | None
    tenant: str


def split_into_groups(
    line: Iterator[Candidate], least: int, most: int
) -> Iterator[list[Candidate]]:
    """Between `least` and `most` jobs each, parted where the least prefix is shared."""
    held: list[Candidate] = []
    joints: list[int] = []  # the tokens that each shares with the next
    for candidate in line:
        if held:
            joints.append(shared_tokens(held[-1].prefix, candidate.prefix))
        held.append(candidate)
        while len(held) > least and (len(held) > most or not _is_worth_joining(held, joints)):
            size = min(range(least, len(held)), key=lambda size: (joints[size - 1], -size))
            yield held[:size]
            held, joints = held[size:], joints[size:]
    if held:
        yield held


def _is_worth_joining(jobs: list[Candidate], joints: list[int]) -> bool:
    shared = min(joints)
    return sum(job.tokens - shared for job in jobs) <= WORTH * shared
