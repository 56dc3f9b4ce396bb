"""Reads, lists, cancels and deletes jobs for a client, which sees only its own tenant's jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from jobs.batches import output
from jobs.db.columns import JsonText
from jobs.db.database import Database
from jobs.db.groups import GroupQuery, scan_timeout, size_of
from jobs.db.records import Condition, Records, RecordType
from jobs.db.tables.batches import PRIORITY, batches, lines_of
from jobs.db.tables.jobs import BODY, BODY_BYTES, MAX_INLINE_BYTES, SINGLE, deltas, has_status, jobs
from jobs.messaging.signals import SignalBus
from jobs.model.batch import Batch
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json, Status, Transition
from jobs.model.strict_json import to_json
from jobs.policies.fallback import Fallback
from jobs.queue.finish import Ending, finish_transaction

CANCELLED = Ending(Transition.CANCEL)


@dataclass(frozen=True, slots=True)
class ListedJob(Job):
    """A job whose result is left as JSON text, since parsing would take many times its size."""

    result_text: str | None
    small_body: Json | None  # This is None unless it was asked for, and for a large body.


class JobFilter(NamedTuple):
    """Chooses among a batch's lines, or among the jobs outside batches if no batch is given."""

    batch: Batch | None = None
    status: Status | None = None
    model: str | None = None
    error_code: str | None = None
    cut_off: bool | None = None
    search: str | None = None  # This is any part of an id or a `custom_id`.

    def conditions(self) -> Iterator[Condition]:
        if self.status:
            yield has_status(self.status)
        if self.model:
            yield jobs.c.model == self.model
        if self.error_code == output.CANCELLED["code"]:
            yield has_status(Status.CANCELLED)  # A cancelled job has no stored error.
        elif self.error_code:
            # This cannot match inside the error's message, where the quotes are escaped.
            code = f'"code":{to_json(self.error_code)}'
            yield sa.type_coerce(jobs.c.error, sa.Text).contains(code, autoescape=True)
        if self.cut_off is not None:
            yield jobs.c.is_cut_off == self.cut_off
        if self.search:
            in_custom_id = jobs.c.custom_id.icontains(to_json(self.search)[1:-1], autoescape=True)
            yield jobs.c.id.contains(self.search, autoescape=True) | in_custom_id


_WITHOUT_RESULT: dict[str, sa.ColumnElement[Any]] = {"priority": PRIORITY, "result": sa.null()}
JOB = RecordType("job", "job_", jobs, Job, computed={"priority": PRIORITY})
JOB_WITHOUT_RESULT = RecordType("job", "job_", jobs, Job, computed=_WITHOUT_RESULT)
_SMALL_BODY = sa.type_coerce(sa.case((BODY_BYTES <= MAX_INLINE_BYTES, jobs.c.body)), JsonText)
_LISTED = _WITHOUT_RESULT | {"result_text": sa.type_coerce(jobs.c.result, sa.Text)}
_LISTED_SIZE = size_of(jobs.c["metadata", "result", "error"])
LISTED_JOB, LISTED_WITH_BODY = (
    RecordType("job", "job_", jobs, ListedJob, computed=_LISTED | {"small_body": body}, size=size)
    for body, size in ((sa.null(), _LISTED_SIZE), (_SMALL_BODY, _LISTED_SIZE + MAX_INLINE_BYTES))
)
_OPTIONS = sa.select(*jobs.c["webhook_url", "fallback", "digest"], BODY)
SUBMITTED = (
    _OPTIONS.add_columns((jobs.c.expires_at - jobs.c.created_at).label("expires_in"))
    .add_columns(*batches.c["model_override", "default_model"])
    .outerjoin_from(jobs, batches, batches.c.id == jobs.c.batch_id)
    .where(jobs.c.id == sa.bindparam("id"))
)

DELTAS_AT_ONCE = 256
JOBS_ERASED_AT_ONCE = 500
# The size of a stored delta is estimated, because adding up the true sizes would read them all.
DELTA_BYTES = 256

NEXT_DELTAS = GroupQuery(
    sa.select(deltas.c.content)
    .where(deltas.c.job_id == sa.bindparam("job_id"), deltas.c.number > sa.bindparam("after"))
    .order_by(deltas.c.number),
    size_of([deltas.c.content]),
    DELTAS_AT_ONCE,
)
_LAST_DELTA = sa.select(sa.func.max(deltas.c.number)).where(deltas.c.job_id == jobs.c.id)
_SIZE_WITH_DELTAS = (
    size_of(jobs.c) + sa.func.coalesce(_LAST_DELTA.scalar_subquery(), 0) * DELTA_BYTES
)


def erase_jobs(connection: sa.Connection, which: Condition) -> None:
    """Delete one group of the matching jobs, together with their streamed deltas."""
    query = GroupQuery(sa.select(jobs.c.id).where(which), _SIZE_WITH_DELTAS, JOBS_ERASED_AT_ONCE)
    ids = [row.id for row in query.read(connection).rows]
    connection.execute(jobs.delete().where(jobs.c.id.in_(ids)))
    connection.execute(deltas.delete().where(deltas.c.job_id.in_(ids)))


class JobStore:
    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._database = database
        self._signals = signals
        self.get = Records(database, JOB).get
        self.get_without_result = Records(database, JOB_WITHOUT_RESULT).get

    def page(
        self,
        tenant: str,
        limit: int,
        after: str | None,
        wanted: JobFilter,
        *,
        oldest_first: bool = False,
        with_bodies: bool = False,
    ) -> Iterator[ListedJob]:
        batch, conditions = wanted.batch, list(wanted.conditions())
        # No index serves these filters, so the query may scan all of the batch's lines.
        timeout = scan_timeout(self._database, batch.total) if batch and conditions else None
        conditions.append(lines_of(batch.id) if batch else SINGLE)
        records = Records(self._database, LISTED_WITH_BODY if with_bodies else LISTED_JOB)
        return records.page(
            tenant, limit, after, *conditions, oldest_first=oldest_first, timeout=timeout
        )

    def as_submitted(self, job: Job) -> Json:
        """Return the `JobRequest` that would queue the same job again."""
        with self._database.read() as connection:
            if (row := connection.execute(SUBMITTED, {"id": job.id}).first()) is None:
                raise JOB.not_found(None)
        request = {
            "endpoint": job.endpoint,
            "priority": job.priority.label,
            "metadata": job.metadata,
            "webhook_url": row.webhook_url,
            "cache": row.digest is not None,
            "expires_in": row.expires_in and round(row.expires_in, 3),
        }
        own_model = job.model
        if job.batch_id:
            # A refused line has no model. A spilled line keeps its own model in `fallback`.
            named = row.model_override or row.body.get("model") or row.default_model
            own_model = row.fallback or job.model or named
        elif row.fallback:
            (own_model, *others), seconds = Fallback(*row.fallback)
            request |= {"fallback_models": others, "fallback_after": seconds}
        return request | {"body": row.body | {"model": job.route or own_model}}

    def body(self, job: Job) -> Json:
        with self._database.read() as connection:
            body: Json | None = connection.scalar(sa.select(BODY).where(jobs.c.id == job.id))
        if body is None:
            raise JOB.not_found(None)
        return body

    def deltas(self, job: Job, after: int) -> tuple[list[Json], bool]:
        """Return the next pieces of the job's streamed answer, and whether more may be stored."""
        with self._database.read() as connection:
            rows, is_full = NEXT_DELTAS.read(connection, {"job_id": job.id, "after": after})
        return [row.content for row in rows], is_full

    def cancel(self, tenant: str, job_id: str) -> Job:
        """Cancel the job and return it. A job that has already ended is left unchanged."""
        self.abandon(tenant, job_id)
        return self.get(tenant, job_id)

    def abandon(self, tenant: str, job_id: str) -> None:
        """Cancel the job if it is unfinished, and read nothing back."""
        with finish_transaction(self._database, self._signals) as transaction:
            transaction.end_matching(JOB.with_id(tenant, job_id), CANCELLED)

    def delete(self, tenant: str, job_id: str) -> None:
        job = self.get_without_result(tenant, job_id)
        if job.batch_id:
            raise Refusal(
                "The job is a line of a batch, and is erased with the batch's files.",
                code="job_in_batch",
                status=409,
            )
        if not job.status.has_ended:
            raise Refusal(
                f"The job is {job.status}; cancel it before deleting it.",
                code="job_not_ended",
                status=409,
            )
        with self._database.write() as connection:
            erase_jobs(connection, JOB.with_id(tenant, job_id))
