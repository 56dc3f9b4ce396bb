"""What the monitor stores: the snapshot that `GET /v1/queues` returns, and the metric totals."""

from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from jobs.db.database import Database
from jobs.db.tables.monitoring import snapshot
from jobs.metrics.series import Totals
from jobs.policies.wait_reasons import WaitReason


class QueueSnapshot(BaseModel):
    model: str
    priority: str
    paused: bool = False
    wait_reason: WaitReason | None = Field(None, description="Why no job of the queue can start.")
    depth: int = Field(0, description="Jobs and batch lines that wait.")
    tokens: int = Field(0, description="The estimated tokens of the waiting work.")
    running: int = 0
    oldest_seconds: float = Field(0, description="The age of the oldest waiting job.")
    drain_rate: float = Field(0, description="Jobs completed a second, over the last minute.")
    p50_seconds: float | None = Field(
        None, description="Time from submit to result, over the last minute."
    )
    p95_seconds: float | None = None
    target_seconds: float


class ModelSnapshot(BaseModel):
    model: str
    workers: int
    desired_workers: int
    kv_use: float = Field(description="The share of KV cache pages that running jobs hold.")
    tokens_per_second: float = Field(description="Prompt and output tokens computed a second.")
    worker_rate: float = Field(
        description="Estimated tokens a second of a busy worker; 0 if unknown."
    )


class Snapshot(BaseModel):
    object: Literal["list"] = "list"
    as_of: float | None = Field(None, description="Null until `tasks` has run.")
    data: list[QueueSnapshot] = []
    models: list[ModelSnapshot] = []


def read_snapshot(database: Database) -> Snapshot:
    with database.read() as connection:
        return Snapshot(**connection.execute(sa.select(snapshot.c.findings)).scalar_one())


def read_totals(database: Database) -> Totals:
    with database.read() as connection:
        return Totals(connection.execute(sa.select(snapshot.c.totals)).scalar_one())
