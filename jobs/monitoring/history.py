"""The last hour and day of throughput, latency and backlog, for the dashboard's charts."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, Field

from jobs.db.database import Database, read_clock
from jobs.db.tables.monitoring import history
from jobs.metrics.journal import EndedJob
from jobs.metrics.series import COMPUTED, Totals
from jobs.model.job import Priority, Status
from jobs.model.latencies import Latencies

SpanName = Literal["hour", "day"]


class ChartSpan(NamedTuple):
    seconds: int
    step_seconds: int


SPANS: dict[SpanName, ChartSpan] = {"hour": ChartSpan(3600, 10), "day": ChartSpan(86_400, 300)}


class ModelActivity(BaseModel):
    tokens: int = 0
    completed: int = 0
    failed: int = 0
    depth: int | None = None  # This is the most that any snapshot has found waiting.


class StepActivity(BaseModel):
    models: dict[str, ModelActivity] = {}
    latencies: dict[str, Latencies] = {}  # The key is a priority.

    def of(self, model: str) -> ModelActivity:
        if model not in self.models:
            self.models[model] = ModelActivity()
        return self.models[model]


class ModelPoint(BaseModel):
    tokens_per_second: float
    jobs_per_second: float
    failed: int
    depth: int | None = Field(description="Null if `tasks` did not run.")


class LatencyPoint(BaseModel):
    p50_seconds: float | None
    p95_seconds: float | None


class HistoryPoint(BaseModel):
    at: int = Field(description="The start of the step.")
    models: dict[str, ModelPoint]
    latency: dict[str, LatencyPoint] = Field(description="From submit to result, by priority.")


class History(BaseModel):
    object: Literal["list"] = "list"
    as_of: float
    step_seconds: int
    data: list[HistoryPoint] = Field(description="It lacks the steps in which nothing ran.")


class HistoryWriter:
    """Changes steps of the history in memory. The caller holds the lock on the snapshot's row."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        self._database, self._connection = database, connection
        self._changed: dict[tuple[int, int], StepActivity] = {}

    def add_entry(self, at: float, ended: list[EndedJob], totals: Totals) -> None:
        for step in self._steps_at(at):
            for (model,) in totals.labels_of(COMPUTED):
                step.of(model).tokens += round(totals.of(COMPUTED, model))
            for job in ended:
                if job.status == Status.FAILED:
                    step.of(job.model).failed += 1
                elif job.status == Status.COMPLETED:
                    step.of(job.model).completed += 1
                    if (label := Priority(job.priority).label) not in step.latencies:
                        step.latencies[label] = Latencies()
                    step.latencies[label].add(job.seconds)

    def add_depths(self, at: float, depths: Mapping[str, int]) -> None:
        for step in self._steps_at(at):
            for model, depth in depths.items():
                step.of(model).depth = max(depth, step.of(model).depth or 0)

    def store(self) -> None:
        for (step_seconds, starts_at), step in self._changed.items():
            key = {"step_seconds": step_seconds, "starts_at": starts_at}
            values = {"activity": step.model_dump(mode="json")}
            insert = self._database.insert(history).values(key | values)
            self._connection.execute(insert.on_conflict_do_update(index_elements=key, set_=values))

    def _steps_at(self, at: float) -> Iterator[StepActivity]:
        for seconds, step_seconds in SPANS.values():
            key = step_seconds, (starts_at := int(at - at % step_seconds))
            if key not in self._changed:
                of_span = history.c.step_seconds == step_seconds
                query = sa.select(history.c.activity).where(of_span).filter_by(starts_at=starts_at)
                if (stored := self._connection.scalar(query)) is None:
                    too_old = history.c.starts_at < starts_at - seconds
                    self._connection.execute(history.delete().where(of_span, too_old))
                self._changed[key] = StepActivity(**stored or {})
            yield self._changed[key]


def read_history(database: Database, span: SpanName) -> History:
    seconds, step_seconds = SPANS[span]
    query = sa.select(history.c.starts_at, history.c.activity).filter_by(step_seconds=step_seconds)
    with database.read() as connection:
        as_of = read_clock(connection)
        query = query.where(history.c.starts_at > int(as_of - seconds))
        rows = connection.execute(query.order_by(history.c.starts_at)).all()
    # The latest step is not over, so its rates are taken over the time that it has had.
    points = [
        _point(at, StepActivity(**activity), min(step_seconds, max(as_of - at, 1)))
        for at, activity in rows
    ]
    return History(as_of=as_of, step_seconds=step_seconds, data=points)


def _point(at: int, step: StepActivity, seconds: float) -> HistoryPoint:
    models = {
        name: ModelPoint(
            tokens_per_second=round(each.tokens / seconds, 3),
            jobs_per_second=round(each.completed / seconds, 3),
            failed=each.failed,
            depth=each.depth,
        )
        for name, each in step.models.items()
    }
    latency = {
        label: LatencyPoint(p50_seconds=each.quantile(0.5), p95_seconds=each.quantile(0.95))
        for label, each in step.latencies.items()
    }
    return HistoryPoint(at=at, models=models, latency=latency)
