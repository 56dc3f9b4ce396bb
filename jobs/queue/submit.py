"""Turns a request into a queued job. Every job but a line of a batch enters here."""

from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, now, precise_now
from jobs.db.records import IdempotencyKey, Records
from jobs.db.tables.jobs import (
    HAS_PREFIX,
    IN_LANE,
    WAITING_SINGLE,
    inline_body,
    insert_large_bodies,
    jobs,
)
from jobs.messaging.signals import BacklogChanged, SignalBus, Submitted, UrgentJob
from jobs.model.api_requests import JobRequest
from jobs.model.bodies.base import Body
from jobs.model.catalog import Catalog
from jobs.model.job import Job, Lane, Priority, Status
from jobs.model.limits import Limits
from jobs.model.strict_json import Path, field_name, to_json
from jobs.model.via import job_ids_in, loop_detected
from jobs.policies.fallback import Fallback
from jobs.policies.order import Neighbour, Order, place_for
from jobs.queue.admission import Admission, NewJob
from jobs.queue.cache import ResponseCache, digest_of
from jobs.queue.response_history import ResponseHistory
from jobs.queue.store import JOB
from jobs.tenants.store import Tenants
from jobs.webhooks.guard import AddressGuard

# A new job may be queued beside a waiting job with a similar prompt. To decide, `NEIGHBOURS` finds
# the job that it would otherwise follow, and the job on each side of it when sorted by prompt
# prefix hash. Prompts that start alike sort together in that order.
_IN_LANE = sa.select(jobs.c.prefix, jobs.c.place).where(WAITING_SINGLE, IN_LANE).limit(1)
_BY_PREFIX, _PREFIX = _IN_LANE.where(HAS_PREFIX), sa.bindparam("prefix", type_=sa.Text)
_OWN_PLACE = precise_now() + sa.bindparam("size_penalty")
_PREVIOUS = _IN_LANE.where(jobs.c.place <= _OWN_PLACE).order_by(
    jobs.c.place.desc(), jobs.c.id.desc()
)
_NEAREST = (
    _BY_PREFIX.where(jobs.c.prefix <= _PREFIX).order_by(jobs.c.prefix.desc(), jobs.c.place.desc()),
    _BY_PREFIX.where(jobs.c.prefix > _PREFIX).order_by(jobs.c.prefix, jobs.c.place),
)
NEIGHBOURS = sa.union_all(
    *(
        sa.select(sa.literal(query is _PREVIOUS), _OWN_PLACE, *query.subquery().c)
        for query in (_PREVIOUS, *_NEAREST)
    )
)


class SubmitMode(NamedTuple):
    """The ways in which routes differ when they submit a job."""

    body_path: Path  # This locates the job's body in the HTTP request, for naming fields in errors.
    default_priority: Priority


AS_JOB = SubmitMode(("body",), Priority.NORMAL)
SYNCHRONOUS = SubmitMode((), Priority.HIGH)
IN_BACKGROUND = SubmitMode((), Priority.NORMAL)


class Submitter:
    def __init__(
        self,
        database: Database,
        signals: SignalBus,
        admission: Admission,
        guard: AddressGuard,
        catalog: Callable[[], Catalog],
        order: Order = Order.ARRIVAL,
        max_request_bytes: int = Limits.max_request_bytes,
    ) -> None:
        self._database = database
        self._signals = signals
        self._admission = admission
        self._guard = guard
        self._catalog = catalog
        self._order = order
        self._records = Records(database, JOB)
        self._tenants = Tenants(database)
        self._cache = ResponseCache(database, signals)
        self._history = ResponseHistory(database, max_request_bytes)

    def submit(
        self,
        tenant: str,
        request: JobRequest,
        mode: SubmitMode = AS_JOB,
        idempotency_key: str | None = None,
        via: str | None = None,
    ) -> tuple[Job, Body]:
        """Validate the request and commit its job, or raise Refusal and store no job."""
        catalog = self._catalog()
        body = catalog.read_body(request.endpoint, request.body, mode.body_path)
        key = IdempotencyKey.of(idempotency_key, request.fingerprint()) if idempotency_key else None
        # A repeated idempotency key returns the job that it first created, even if admission
        # control would refuse a new job.
        if (job := self._records.replay(tenant, key)) is None:
            given = self._history.add_to(request.body, request.endpoint, tenant, mode.body_path)
            if given is not request.body:
                request = request.model_copy(update={"body": given})
                body = catalog.read_body(request.endpoint, given, mode.body_path)
            new = self._resolve(tenant, request, body, mode, catalog)
            self._refuse_loop(new.lane.model, earlier_ids := job_ids_in(via))
            self._admission.admit(new)
            job = self._enqueue(new, request, body, key, ",".join(earlier_ids) or None)
        return job, body

    def _resolve(
        self, tenant: str, request: JobRequest, body: Body, mode: SubmitMode, catalog: Catalog
    ) -> NewJob:
        if request.webhook_url is not None:
            self._guard.check_url(request.webhook_url, "webhook_url")
        quota = self._tenants.quota(tenant)
        asked = request.priority if "priority" in request.model_fields_set else None
        priority = quota.priority(asked, mode.default_priority)
        param = field_name((*mode.body_path, "model"))
        model = catalog.resolve(body.model, param, request.endpoint)
        others = [catalog.resolve(name, "fallback_models") for name in request.fallback_models]
        models = list(dict.fromkeys([model, *others]))
        fallback = Fallback(models, request.fallback_after) if len(models) > 1 else None
        lane = Lane(model, priority, tenant)
        route = catalog.route_of(body.model, request.endpoint)
        return NewJob(lane, quota, body.estimate, request.expires_in, fallback, route)

    def _refuse_loop(self, model: str, earlier_ids: list[str]) -> None:
        """Refuse a request that one of this service's own jobs for the same model has led to."""
        if earlier_ids:
            own = sa.exists().where(jobs.c.id.in_(earlier_ids), jobs.c.model == model)
            with self._database.read() as connection:
                if connection.scalar(sa.select(own)):
                    raise loop_detected(f"came back to the model {model!r}, which sent it on")

    def _enqueue(
        self,
        new: NewJob,
        request: JobRequest,
        body: Body,
        key: IdempotencyKey | None,
        via: str | None,
    ) -> Job:
        model, priority, tenant = new.lane
        digest = digest_of(tenant, request.endpoint, body) if request.cache else None
        text = to_json(request.body)
        job = self._records.create(
            tenant,
            key,
            lambda connection, job_id: insert_large_bodies(connection, {job_id: text}),
            endpoint=request.endpoint,
            model=model,
            route=new.route,
            priority=priority.value,
            tier=priority.tier.value,
            place=self._place(new),
            status=Status.QUEUED,
            expires_at=now() + new.expires_in if new.expires_in else None,
            fallback=new.fallback,
            fallback_at=now() + new.fallback.seconds if new.fallback else None,
            digest=digest,
            webhook_url=request.webhook_url,
            metadata=request.metadata,
            body=sa.type_coerce(inline_body(text), sa.Text),
            body_bytes=len(text),
            via=via,
            **new.estimate._asdict(),
        )
        if digest and self._cache.answer(model, {job.id: digest}):
            return self._records.get(tenant, job.id)
        # `UrgentJob` lets a worker claim the job without the dispatcher. Only the dispatcher
        # enforces `max_running`, so the signal is not sent for a tenant with that limit.
        if priority == Priority.HIGH and new.quota.max_running is None:
            self._signals.send(UrgentJob(model, job.id))
        self._signals.send(Submitted(new.lane))
        self._signals.send(BacklogChanged())
        return job

    def _place(self, new: NewJob) -> float | sa.ColumnElement[float]:
        """Return the job's sort key among the jobs of its tenant, model and priority.

        The key is a time, and the earliest goes first. Jobs that share a key count as a group.
        """
        (tokens, prefix), rows = new.estimate, []
        size_penalty = self._order.size_penalty(tokens)
        if prefix:
            wanted = new.lane.as_parameters() | {"prefix": prefix, "size_penalty": size_penalty}
            with self._database.read() as connection:
                rows = list(connection.execute(NEIGHBOURS, wanted))
        if not rows:
            return precise_now() + size_penalty
        previous = next((other for is_previous, _, other, _ in rows if is_previous), "")
        neighbours = [Neighbour(*row[2:]) for row in rows]
        return place_for(prefix, rows[0][1], previous, neighbours)
