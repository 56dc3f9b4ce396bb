"""What a job is."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

from jobs.states import Status

Json = dict[str, Any]
PriorityName = Literal["high", "normal", "low"]

DEFAULT_TENANT = "default"
# The causes of failure that are no fault in the request.
ENGINE_CRASHED, STREAM_INTERRUPTED = "engine_crashed", "stream_interrupted"


class Priority(IntEnum):
    """Lower goes first. The numbers are stored."""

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
    """The queue that a job is sent to, and its priority in the engine. The numbers are stored."""

    HIGH = 0
    RESERVED = 1  # normal and low jobs within their tenant's reserved slots
    NORMAL = 2
    LOW = 3


@dataclass(frozen=True, slots=True)
class Job:
    """Times are Unix seconds on the database's clock. `tables.py` explains the fields."""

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
