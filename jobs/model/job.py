"""A job, its statuses and the transitions between them, and the priorities and queues of jobs."""

from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
PriorityName = Literal["high", "normal", "low"]

DEFAULT_TENANT = "default"
ENGINE_CRASHED, STREAM_INTERRUPTED = "engine_crashed", "stream_interrupted"
UPSTREAM_ERROR, WORKER_ERROR = "upstream_error", "worker_error"
# A job that failed with one of these codes is reported as a 500, in a reply and in an error file.
SERVER_ERROR_CODES = (ENGINE_CRASHED, STREAM_INTERRUPTED, UPSTREAM_ERROR, WORKER_ERROR)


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


class Transition(Enum):
    """A change of a job's status: the statuses that it may start from, and the one it leads to.

    No transition leaves an ended status, so a result never changes once a client has seen it.
    """

    CLAIM = (Status.QUEUED,), Status.IN_PROGRESS
    REQUEUE = (Status.IN_PROGRESS,), Status.QUEUED
    COMPLETE = (Status.IN_PROGRESS,), Status.COMPLETED
    FAIL = (Status.IN_PROGRESS,), Status.FAILED
    CANCEL = (Status.QUEUED, Status.IN_PROGRESS), Status.CANCELLED
    # The response cache holds the result of an identical job.
    REUSE = (Status.QUEUED,), Status.COMPLETED
    # The job is a line of a batch, and its request is invalid.
    REFUSE = (Status.QUEUED,), Status.FAILED
    # The job did not start within its `expires_in`.
    EXPIRE = (Status.QUEUED,), Status.EXPIRED
    # The job is a line of a batch that has passed its deadline.
    EXPIRE_WITH_BATCH = (Status.QUEUED, Status.IN_PROGRESS), Status.EXPIRED

    def __init__(self, sources: tuple[Status, ...], target: Status) -> None:
        self.sources = sources
        self.target = target


class Priority(IntEnum):
    """A lower number is more urgent. The numbers are stored in the database, so must not change."""

    HIGH = 0
    NORMAL = 1
    LOW = 2

    @property
    def label(self) -> str:
        return self.name.lower()

    @classmethod
    def named(cls, label: str) -> "Priority":
        return cls[label.upper()]

    @property
    def tier(self) -> "Tier":
        return Tier[self.name]


class Tier(IntEnum):
    """The broker queue that a job is sent to, which is also its priority in the engine.

    The numbers are stored in the database, so they cannot change.
    """

    HIGH = 0
    # Normal and low jobs are promoted to this tier while their tenant is within its
    # `reserved_slots` quota, so that they go ahead of other normal and low jobs.
    RESERVED = 1
    NORMAL = 2
    LOW = 3


class Lane(NamedTuple):
    """One tenant's queue of jobs for one model at one priority."""

    model: str
    priority: Priority
    tenant: str

    def as_parameters(self) -> dict[str, Any]:
        return {"model": self.model, "priority": self.priority.value, "tenant": self.tenant}


@dataclass(frozen=True, slots=True)
class Job:
    """Some columns of a `jobs` row; `jobs/db/tables/jobs.py` explains them.

    For a line of a batch, `priority` is the batch's. Times are Unix seconds on the database's
    clock.
    """

    id: str
    tenant: str
    endpoint: str
    model: str
    priority: Priority
    status: Status
    created_at: float
    started_at: float | None
    finished_at: float | None
    attempts: int
    batch_id: str | None
    metadata: Json
    result: Json | None
    error: Json | None
    tokens: int
    place: float | None
    tier: int | None
    dispatched_at: float | None
    custom_id: str | None
    is_cut_off: bool | None
    weights: str | None
    route: str | None
