"""A worker's timing. Every command's options need this, so it imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WorkerTiming:
    """A worker's timeouts and intervals, all in seconds."""

    lease: float = 15
    # A worker that holds jobs but makes no progress for this long counts as hung. The default is
    # longer than the lease, because one step of a large model can outlast a lease.
    stall: float = 120
    checkpoint: float = 5
    grace: float = 5
