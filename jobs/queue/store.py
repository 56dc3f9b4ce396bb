"""Reads, lists, cancels and deletes jobs for a client, which sees only its own tenant's jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.groups import GroupQuery, scan_timeout, size_of
from jobs.db.records import Condition, Records, RecordType
from jobs.db.tables.batches import PRIORITY, lines_of
from jobs.db.tables.jobs import BODY, SINGLE, deltas, has_status, jobs
from jobs.messaging.signals import SignalBus
from jobs.model.batch import Batch
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json, Status, Transition
from jobs.queue.finish import Ending, finish_transaction

CANCELLED = Ending(Transition.CANCEL)


@dataclass(frozen=True, slots=True)
class ListedJob(Job):
    """A job whose result is left as JSON text, since parsing would take many times its size."""

    result_text: str | None


_WITHOUT_RESULT: dict[str, sa.ColumnElement[Any]] = {"priority": PRIORITY, "result": sa.null()}
JOB = RecordType("job", "job_", jobs, Job, computed={"priority": PRIORITY})
JOB_WITHOUT_RESULT = RecordType("job", "job_", jobs, Job, computed=_WITHOUT_RESULT)
LISTED_JOB = RecordType(
    *("job", "job_", jobs, ListedJob),
    computed=_WITHOUT_RESULT | {"result_text": sa.type_coerce(jobs.c.result, sa.Text)},
    size=size_of(jobs.c["metadata", "result", "error"]),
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
        self._page = Records(database, LISTED_JOB).page
        self.get = Records(database, JOB).get
        self.get_without_result = Records(database, JOB_WITHOUT_RESULT).get

    def newest(
        self,
        tenant: str,
        limit: int,
        after: str | None = None,
        status: Status | None = None,
        batch: Batch | None = None,
    ) -> Iterator[ListedJob]:
        """List a batch's lines, or the jobs outside batches if no batch is given, newest first."""
        scope = lines_of(batch.id) if batch else SINGLE
        if status is None:
            return self._page(tenant, limit, after, scope)
        # No index finds a batch's lines by their status.
        timeout = scan_timeout(self._database, batch.total) if batch else None
        return self._page(tenant, limit, after, scope, has_status(status), timeout=timeout)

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
