"""What a client does with jobs. Every query is confined to one tenant."""

import sqlalchemy as sa

from jobs.batches.tables import batches, lines_of
from jobs.database import Database, now
from jobs.ending import Ending, ending_jobs
from jobs.errors import Refusal
from jobs.job import Job, Priority
from jobs.records import Key, Kind, Records
from jobs.signals import Signals, Topic
from jobs.states import Move, Status
from jobs.submission import Submission
from jobs.tables import IN_QUEUE, SINGLE, has_status, jobs

MAX_QUEUE_POSITION = 1000  # counting further would make polling slower as the backlog grows
CANCELLED = Ending(Move.CANCEL)

# Spelt out, since SQLAlchemy cannot correlate a subquery with the table of an INSERT.
_ITS_BATCH = batches.c.id == sa.literal_column("jobs.batch_id")
_ITS_BATCHS_PRIORITY = sa.select(batches.c.priority).where(_ITS_BATCH).scalar_subquery()
JOB = Kind(
    "job",
    "job_",
    jobs,
    Job,
    computed={"priority": sa.func.coalesce(jobs.c.priority, _ITS_BATCHS_PRIORITY)},
)


class JobStore:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals
        self._records = Records(database, JOB)
        self.get = self._records.get
        self.replay = self._records.replay

    def create(self, tenant: str, submission: Submission, model: str, key: Key | None) -> Job:
        job = self._records.create(
            tenant,
            key,
            endpoint=submission.endpoint,
            model=model,
            priority=Priority[submission.priority.upper()].value,
            status=Status.QUEUED,
            expires_at=now() + submission.expires_in if submission.expires_in else None,
            webhook_url=submission.webhook_url,
            metadata=submission.metadata,
            body=submission.body,
        )
        self._signals.send(Topic.BACKLOG)
        return job

    def queue_position(self, job: Job) -> int | None:
        """1 for the job that is next."""
        if job.status != Status.QUEUED or job.batch_id:
            return None
        order = (jobs.c.priority, jobs.c.id)
        ahead = (
            sa.select(jobs.c.id)
            .where(IN_QUEUE, jobs.c.model == job.model)
            .where(sa.tuple_(*order) < (job.priority.value, job.id))
            .order_by(*order)
            .limit(MAX_QUEUE_POSITION - 1)
        )
        with self._database.read() as connection:
            count = sa.select(sa.func.count()).select_from(ahead.subquery())
            return connection.execute(count).scalar_one() + 1

    def newest(
        self,
        tenant: str,
        limit: int,
        after: str | None = None,
        status: Status | None = None,
        batch_id: str | None = None,
    ) -> list[Job]:
        """The lines of a batch, or else the jobs that are in none."""
        among = lines_of(batch_id) if batch_id else SINGLE
        return self._records.page(
            tenant, limit, after, among, has_status(status) if status else sa.true()
        )

    def cancel(self, tenant: str, job_id: str) -> Job:
        """A job that has already ended stays as it is."""
        with ending_jobs(self._database, self._signals) as transaction:
            transaction.end_all(JOB.the(tenant, job_id), CANCELLED)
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
            connection.execute(jobs.delete().where(JOB.the(tenant, job_id)))
