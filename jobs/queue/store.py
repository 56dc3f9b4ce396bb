"""Reads, lists, cancels and deletes jobs for a client, which sees only its own tenant's jobs."""

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.records import Condition, Records, RecordType
from jobs.db.tables.batches import PRIORITY, lines_of
from jobs.db.tables.jobs import SINGLE, deltas, has_status, jobs
from jobs.messaging.signals import SignalBus
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json, Status, Transition
from jobs.queue.finish import Ending, finish_transaction

CANCELLED = Ending(Transition.CANCEL)

JOB = RecordType("job", "job_", jobs, Job, computed={"priority": PRIORITY})


NEXT_DELTAS = (
    sa.select(deltas.c.content)
    .where(deltas.c.job_id == sa.bindparam("job_id"), deltas.c.number > sa.bindparam("after"))
    .order_by(deltas.c.number)
    .limit(sa.bindparam("limit"))
)


def erase_jobs(connection: sa.Connection, which: Condition) -> None:
    """Delete the matching jobs together with their streamed deltas."""
    erased = connection.scalars(jobs.delete().where(which).returning(jobs.c.id)).all()
    connection.execute(deltas.delete().where(deltas.c.job_id.in_(erased)))


class JobStore:
    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._database = database
        self._signals = signals
        self._records = Records(database, JOB)
        self.get = self._records.get

    def newest(
        self,
        tenant: str,
        limit: int,
        after: str | None = None,
        status: Status | None = None,
        batch_id: str | None = None,
    ) -> list[Job]:
        """List a batch's lines, or the jobs outside batches if no batch is given, newest first."""
        scope = lines_of(batch_id) if batch_id else SINGLE
        return self._records.page(
            tenant, limit, after, scope, has_status(status) if status else sa.true()
        )

    def body(self, job: Job) -> Json:
        with self._database.read() as connection:
            body: Json | None = connection.scalar(sa.select(jobs.c.body).filter_by(id=job.id))
        if body is None:
            raise JOB.not_found(None)
        return body

    def deltas(self, job: Job, after: int, limit: int) -> list[Json]:
        """Return up to `limit` pieces of the job's streamed answer, after piece number `after`."""
        with self._database.read() as connection:
            wanted = {"job_id": job.id, "after": after, "limit": limit}
            return list(connection.scalars(NEXT_DELTAS, wanted))

    def cancel(self, tenant: str, job_id: str) -> Job:
        """Cancel the job and return it. A job that has already ended is left unchanged."""
        with finish_transaction(self._database, self._signals) as transaction:
            transaction.end_matching(JOB.with_id(tenant, job_id), CANCELLED)
        return self.get(tenant, job_id)

    def delete(self, tenant: str, job_id: str) -> None:
        job = self.get(tenant, job_id)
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
