"""The states of a job, and every move between them."""

from enum import Enum, StrEnum


class Status(StrEnum):
    QUEUED = "queued"
    IN_PROGRESS = "in_progress"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def has_ended(self) -> bool:
        return self not in (Status.QUEUED, Status.IN_PROGRESS)


class Move(Enum):
    """No move leaves an ended state, so a result never changes once a client has seen it."""

    CLAIM = (Status.QUEUED,), Status.IN_PROGRESS
    REQUEUE = (Status.IN_PROGRESS,), Status.QUEUED
    COMPLETE = (Status.IN_PROGRESS,), Status.COMPLETED
    REUSE = (Status.QUEUED,), Status.COMPLETED  # the result of an identical job
    FAIL = (Status.IN_PROGRESS,), Status.FAILED
    CANCEL = (Status.QUEUED, Status.IN_PROGRESS), Status.CANCELLED
    EXPIRE = (Status.QUEUED,), Status.EXPIRED
    CUT_OFF = (Status.QUEUED, Status.IN_PROGRESS), Status.EXPIRED  # by its batch's deadline

    def __init__(self, sources: tuple[Status, ...], target: Status) -> None:
        self.sources = sources
        self.target = target
