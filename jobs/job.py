"""What a job is."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from jobs.states import Status

Json = dict[str, Any]

DEFAULT_TENANT = "default"
ENGINE_CRASHED = "engine_crashed"  # the one cause of failure that is no fault in the request


class Priority(IntEnum):
    """Lower goes first. The numbers are stored."""

    HIGH = 0
    NORMAL = 1
    LOW = 2

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class Job:
    """A job as its client sees it. Times are Unix seconds on the database's clock."""

    id: str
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
