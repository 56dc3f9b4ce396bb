"""What a client does with jobs. Every query is confined to one tenant."""

import hashlib
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from jobs.database import Database, now
from jobs.errors import Refusal
from jobs.ids import is_id, new_id
from jobs.job import Job, Priority
from jobs.signals import Signals, Topic
from jobs.states import Move, Status
from jobs.submission import Submission
from jobs.tables import KEYED, QUEUED, has_status, jobs, moving

MAX_QUEUE_POSITION = 1000  # counting further would make polling slower as the backlog grows

JOB_COLUMNS = [jobs.c[field.name] for field in fields(Job)]


class JobStore:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals

    def create(self, tenant: str, submission: Submission, model: str, key: str | None) -> Job:
        """Once this returns, the job is on disk. A key seen before returns its first job."""
        insert = self._database.insert(jobs).values(
            id=new_id("job"),
            tenant=tenant,
            endpoint=submission.endpoint,
            model=model,
            priority=Priority[submission.priority.upper()].value,
            status=Status.QUEUED,
            created_at=now(),
            expires_at=now() + submission.expires_in if submission.expires_in else None,
            idempotency_key=_hash(key) if key else None,
            fingerprint=submission.fingerprint() if key else None,
            metadata=submission.metadata,
            body=submission.body,
        )
        insert = insert.on_conflict_do_nothing(
            index_elements=["tenant", "idempotency_key"], index_where=KEYED
        )
        with self._database.write() as connection:
            row = connection.execute(insert.returning(*JOB_COLUMNS)).first()
        if row is None:
            # If the first job was deleted just now, its key is free again.
            first = self.replay(tenant, submission, key)
            return first or self.create(tenant, submission, model, key)
        self._signals.send(Topic.BACKLOG)
        return _job(row)

    def replay(self, tenant: str, submission: Submission, key: str | None) -> Job | None:
        """The job that this idempotency key has made, if any."""
        if not key:
            return None
        query = sa.select(*JOB_COLUMNS, jobs.c.fingerprint).where(
            jobs.c.tenant == tenant, jobs.c.idempotency_key == _hash(key)
        )
        with self._database.read() as connection:
            row = connection.execute(query).first()
        if row and row.fingerprint != submission.fingerprint():
            raise Refusal(
                "This Idempotency-Key was already used with a different request.",
                code="idempotency_key_reused",
                param="Idempotency-Key",
                status=409,
            )
        return _job(row) if row else None

    def get(self, tenant: str, job_id: str) -> Job:
        with self._database.read() as connection:
            row = connection.execute(sa.select(*JOB_COLUMNS).where(_the(tenant, job_id))).first()
        if row is None:
            raise Refusal("There is no job with this id.", code="job_not_found", status=404)
        return _job(row)

    def queue_position(self, job: Job) -> int | None:
        """1 for the job that is next."""
        if job.status != Status.QUEUED:
            return None
        order = (jobs.c.priority, jobs.c.id)
        ahead = (
            sa.select(jobs.c.id)
            .where(QUEUED, jobs.c.model == job.model)
            .where(sa.tuple_(*order) < (job.priority.value, job.id))
            .order_by(*order)
            .limit(MAX_QUEUE_POSITION - 1)
        )
        with self._database.read() as connection:
            count = sa.select(sa.func.count()).select_from(ahead.subquery())
            return connection.execute(count).scalar_one() + 1

    def newest(
        self, tenant: str, limit: int, after: str | None, status: Status | None
    ) -> list[Job]:
        query = sa.select(*JOB_COLUMNS).where(jobs.c.tenant == tenant)
        if after:
            if not is_id("job", after):
                raise Refusal("after should be a job's id.", code="invalid_value", param="after")
            query = query.where(jobs.c.id < after)
        if status:
            query = query.where(has_status(status))
        with self._database.read() as connection:
            return list(
                map(_job, connection.execute(query.order_by(jobs.c.id.desc()).limit(limit)))
            )

    def cancel(self, tenant: str, job_id: str) -> Job:
        """A job that has already ended stays as it is."""
        with self._database.write() as connection:
            cancelled = connection.execute(moving(Move.CANCEL).where(_the(tenant, job_id))).rowcount
        if cancelled:
            self._signals.send(Topic.ENDED, [job_id])
        return self.get(tenant, job_id)

    def delete(self, tenant: str, job_id: str) -> None:
        if not (status := self.get(tenant, job_id).status).has_ended:
            raise Refusal(
                f"The job is {status}; cancel it before deleting it.",
                code="job_not_ended",
                status=409,
            )
        with self._database.write() as connection:
            connection.execute(jobs.delete().where(_the(tenant, job_id)))


def _the(tenant: str, job_id: str) -> sa.ColumnElement[bool]:
    return (jobs.c.tenant == tenant) & (jobs.c.id == job_id) if is_id("job", job_id) else sa.false()


def _job(row: sa.Row[*tuple[Any, ...]]) -> Job:
    values = {column.name: value for column, value in zip(JOB_COLUMNS, row, strict=False)}
    values.update(priority=Priority(row.priority), status=Status(row.status))
    return Job(**values)


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
