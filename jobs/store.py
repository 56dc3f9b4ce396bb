"""What a client does with jobs. Every query is confined to one tenant."""

import sqlalchemy as sa

from jobs.batches.tables import PRIORITY, lines_of
from jobs.broker import Queue
from jobs.cache import ResponseCache
from jobs.database import Database, now
from jobs.ending import Ending, ending_jobs
from jobs.errors import Refusal
from jobs.job import Job, Json
from jobs.policies.order import Neighbour, Order, place_for
from jobs.records import Condition, Key, Kind, Records
from jobs.signals import Signals, Topic
from jobs.states import Move, Status
from jobs.submission import NewJob
from jobs.tables import HAS_PREFIX, IN_LANE, SINGLE, WAITING_SINGLE, deltas, has_status, jobs

CANCELLED = Ending(Move.CANCEL)

JOB = Kind("job", "job_", jobs, Job, computed={"priority": PRIORITY})


_NEIGHBOURS = sa.select(jobs.c.prefix, jobs.c.place).where(WAITING_SINGLE, IN_LANE).limit(1)
_BY_PREFIX, _PREFIX = _NEIGHBOURS.where(HAS_PREFIX), sa.bindparam("prefix", type_=sa.Text)
PREVIOUS = _NEIGHBOURS.where(jobs.c.place <= now() + sa.bindparam("handicap")).order_by(
    jobs.c.place.desc(), jobs.c.id.desc()
)
NEAREST = (
    _BY_PREFIX.where(jobs.c.prefix <= _PREFIX).order_by(jobs.c.prefix.desc(), jobs.c.place.desc()),
    _BY_PREFIX.where(jobs.c.prefix > _PREFIX).order_by(jobs.c.prefix, jobs.c.place),
)
SURROUNDINGS = sa.union_all(
    *(
        sa.select(sa.literal(query is PREVIOUS), now(), *query.subquery().c)
        for query in (PREVIOUS, *NEAREST)
    )
)
NEXT_DELTAS = (
    sa.select(deltas.c.content)
    .where(deltas.c.job_id == sa.bindparam("job_id"), deltas.c.number > sa.bindparam("after"))
    .order_by(deltas.c.number)
    .limit(sa.bindparam("limit"))
)


def erase_jobs(connection: sa.Connection, which: Condition) -> None:
    """With what they have streamed."""
    erased = connection.scalars(jobs.delete().where(which).returning(jobs.c.id)).all()
    connection.execute(deltas.delete().where(deltas.c.job_id.in_(erased)))


class JobStore:
    def __init__(self, database: Database, signals: Signals, order: Order = Order.ARRIVAL) -> None:
        self._database = database
        self._signals = signals
        self._order = order
        self._cache = ResponseCache(database, signals)
        self._records = Records(database, JOB)
        self.get = self._records.get
        self.replay = self._records.replay

    def create(self, new: NewJob, key: Key | None) -> Job:
        given, (model, priority, tenant) = new.submission, new.lane
        job = self._records.create(
            tenant,
            key,
            endpoint=given.endpoint,
            model=model,
            priority=priority.value,
            tier=priority.tier.value,
            place=self._place(new),
            status=Status.QUEUED,
            expires_at=now() + given.expires_in if given.expires_in else None,
            fallback=new.fallback,
            fallback_at=now() + new.fallback.seconds if new.fallback else None,
            digest=new.digest,
            webhook_url=given.webhook_url,
            metadata=given.metadata,
            body=given.body,
            **new.estimate._asdict(),
        )
        if new.digest and self._cache.answer(model, {job.id: new.digest}):
            return self.get(tenant, job.id)
        if new.may_skip_dispatch:
            self._signals.send(Topic.URGENT, [f"{job.id} {Queue(model, priority.tier).name}"])
        self._signals.send(Topic.BACKLOG)
        return job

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

    def body(self, job: Job) -> Json:
        with self._database.read() as connection:
            body: Json | None = connection.scalar(sa.select(jobs.c.body).filter_by(id=job.id))
        if body is None:
            raise JOB.not_found(None)
        return body

    def deltas(self, job: Job, after: int, limit: int) -> list[Json]:
        """The contents of those that follow the first `after`."""
        with self._database.read() as connection:
            wanted = {"job_id": job.id, "after": after, "limit": limit}
            return list(connection.scalars(NEXT_DELTAS, wanted))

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
            erase_jobs(connection, JOB.the(tenant, job_id))

    def _place(self, new: NewJob) -> float | sa.ColumnElement[float]:
        (tokens, prefix), rows = new.estimate, []
        handicap = self._order.handicap(tokens)
        if prefix:
            wanted = new.lane.as_parameters() | {"prefix": prefix, "handicap": handicap}
            with self._database.read() as connection:
                rows = list(connection.execute(SURROUNDINGS, wanted))
        if not rows:
            return now() + handicap
        previous = next((other for is_previous, _, other, _ in rows if is_previous), "")
        neighbours = [Neighbour(*row[2:]) for row in rows]
        return place_for(prefix, rows[0][1] + handicap, previous, neighbours)
