"""The registry of live workers and of known models."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.tables.fleet import ALIVE, leases, models, pauses, routes, workers
from jobs.db.tables.jobs import ALL_RUNNING, jobs
from jobs.model.catalog import Catalog, ModelKind
from jobs.model.weights import ServedWeights
from jobs.policies.canary import draw

BEATS_PER_LEASE = 5
STILL_LOADING = "A model is still loading."
NOT_LOADED = "The model is not loaded now (--max-loaded)."
RELOADING = "A model is loading again, because its engine crashed or hung."


@dataclass(frozen=True, slots=True)
class KnownModel:
    name: str
    created_at: float
    slots: int  # This is the total over the model's live workers.
    workers: int
    is_upstream: bool = False
    kind: str | None = None
    retired_at: float | None = None
    successor: str | None = None


def heirs_of(known: Iterable[KnownModel]) -> dict[str, str]:
    """Map each model to the one that does its work: itself or, once retired, any successor."""
    return {m.name: m.successor or m.name for m in known if m.successor or m.retired_at is None}


class Throughput(NamedTuple):
    """One worker's speed, in estimated tokens per second."""

    while_busy: float
    recent: list[float]  # These rates, indexed by `Tier`, are averaged over idle time too.


class WorkerStatus(NamedTuple):
    """The state that a worker reports in each heartbeat."""

    model: str
    slots: int
    cache_tag: str = ""
    throughput: Throughput | None = None
    kv_use: float = 0
    is_upstream: bool = False
    unready_reason: str | None = None
    kind: ModelKind | None = None  # An upstream worker does not know its model's kind.
    weights: ServedWeights = ServedWeights()
    is_standby: bool = False  # The worker has no slots now, but loads its model when it is needed.


class LiveWorker(NamedTuple):
    id: str
    model: str
    slots: int
    rate: float
    kv_use: float
    unready_reason: str | None
    is_standby: bool
    source: str | None
    revision: str | None
    fingerprint: str | None
    running: int


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database

    def announce(self, model: str, *, is_upstream: bool = False) -> None:
        """Accept jobs for a model that may have no worker yet."""
        with self._database.write() as connection:
            self._announce(connection, model)
            _revive(connection, model)
            if is_upstream:
                connection.execute(UPDATE_IS_UPSTREAM, {"model": model})

    def revive(self, model: str) -> None:
        """Undo the retirement of a model, because a new process has been told to serve it."""
        with self._database.write() as connection:
            _revive(connection, model)

    def heartbeat(self, worker_id: str, status: WorkerStatus, lease_seconds: float) -> None:
        model, lease = status.model, status._asdict() | {"expires_at": now() + lease_seconds}
        kind = lease.pop("kind")
        lease.update(lease.pop("weights")._asdict())
        if throughput := lease.pop("throughput"):
            lease.update(rate=throughput.while_busy, recent_rates=throughput.recent)
        insert = self._database.insert(workers).values(id=worker_id, **lease)
        with self._database.write() as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=lease))
            # Every heartbeat registers the model again, in case a `headrace serve` that was started
            # on the same database has deleted it in `Fleet.reset`.
            self._announce(connection, model)
            connection.execute(UPDATE_IS_UPSTREAM, {"model": model})
            if kind:
                connection.execute(UPDATE_KIND, {"model": model, "new_kind": kind.value})

    def leave(self, worker_id: str) -> None:
        with self._database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker_id))

    def reset(self, keep_models: Collection[str]) -> None:
        """Forget all workers and leases, and all models but `keep_models` and retired ones.

        Call this only at the start of a process that runs the whole service alone. Any stored
        worker or lease then belongs to a process that has exited.
        """
        with self._database.write() as connection:
            connection.execute(workers.delete())
            connection.execute(leases.delete())
            connection.execute(
                models.delete().where(
                    models.c.name.not_in(keep_models), models.c.retired_at.is_(None)
                )
            )
            # A name may now stand for another model, so what was known of it is forgotten.
            connection.execute(models.update().values(is_upstream=False, kind=None))

    def models(self) -> list[KnownModel]:
        """Return every registered model, including those that were lately retired."""
        with self._database.read() as connection:
            return [KnownModel(*row) for row in connection.execute(MODELS_WITH_SLOTS)]

    def workers(self) -> list[LiveWorker]:
        with self._database.read() as connection:
            return list(map(LiveWorker._make, connection.execute(LIVE_WORKERS)))

    def catalog(
        self, configured: Collection[str], as_of: float = math.inf, *, is_for_retry: bool = False
    ) -> Catalog:
        """Return the models and defaults for one job or batch, and draw a model for each route.

        A model counts as served if it has a worker or is `configured`. If none does, all count.
        One that was retired after the time `as_of` is still included. For a retry, so is any that
        has a successor, to which the lines then move.
        """
        with self._database.read() as connection:
            every = (KnownModel(*row) for row in connection.execute(MODELS_WITH_SLOTS))
            known = [
                m
                for m in every
                if m.retired_at is None or m.retired_at > as_of or (is_for_retry and m.successor)
            ]
            shares = connection.execute(SHARES).all()
        names = [model.name for model in known]
        served = [model for model in known if model.workers or model.name in configured] or known
        upstream = frozenset(model.name for model in known if model.is_upstream)
        default_by_kind = {}
        for kind in ModelKind:
            # A model of unknown kind may be able to answer. If no served model can, the request
            # waits for one that has no worker at present, as after scaling to zero.
            able = [model for model in served if model.kind in (kind, None)]
            able = able or [model for model in known if model.kind == kind]
            if len(able) == 1:
                default_by_kind[kind] = able[0].name
        default = served[0].name if len(served) == 1 else None
        loading = tuple(m.name for m in served if not (m.kind or m.workers or m.is_upstream))
        kinds = {model.name: ModelKind(model.kind) for model in known if model.kind}
        routed = {route: model for route, each in shares if (model := draw(each, names))}
        return Catalog(names, default, upstream, default_by_kind, loading, kinds, routed)

    def _announce(self, connection: sa.Connection, model: str) -> None:
        insert = self._database.insert(models).values(name=model, created_at=now())
        connection.execute(insert.on_conflict_do_nothing())


def _revive(connection: sa.Connection, model: str) -> None:
    if connection.execute(REVIVE, {"model": model}).rowcount:
        connection.execute(pauses.delete().filter_by(model=model))


_HELD = (
    sa.select(jobs.c.worker_id, sa.func.count().label("count"))
    .where(ALL_RUNNING)
    .group_by(jobs.c.worker_id)
    .subquery()
)
LIVE_WORKERS = (
    sa.select(*workers.c[LiveWorker._fields[:-1]], sa.func.coalesce(_HELD.c["count"], 0))
    .outerjoin(_HELD, _HELD.c.worker_id == workers.c.id)
    .where(ALIVE)
    .order_by(workers.c.id)
)
MODELS_WITH_SLOTS = (
    sa.select(models.c.name, models.c.created_at, sa.func.coalesce(sa.func.sum(workers.c.slots), 0))
    .add_columns(sa.func.count(workers.c.id))
    .add_columns(*models.c["is_upstream", "kind", "retired_at", "successor"])
    .outerjoin(workers, (workers.c.model == models.c.name) & ALIVE)
    .group_by(models.c.name)
    .order_by(models.c.name)
)
SHARES = sa.select(routes.c.name, routes.c.shares)
REVIVE = (
    models.update()
    .where(models.c.name == sa.bindparam("model"), models.c.retired_at.is_not(None))
    .values(retired_at=None, successor=None, cancels_work=False)
)
# While any of a model's workers runs the local engine, bodies are checked for that engine, so that
# whichever worker claims a job can run it.
_HAS_NO_LOCAL_WORKER = ~sa.exists().where(
    ALIVE, workers.c.model == sa.bindparam("model"), ~workers.c.is_upstream
)
UPDATE_IS_UPSTREAM = (
    models.update()
    .where(models.c.name == sa.bindparam("model"), models.c.is_upstream != _HAS_NO_LOCAL_WORKER)
    .values(is_upstream=_HAS_NO_LOCAL_WORKER, kind=None)
)
UPDATE_KIND = (
    models.update()
    .where(models.c.name == sa.bindparam("model"))
    .where(models.c.kind.is_distinct_from(sa.bindparam("new_kind")))
    .values(kind=sa.bindparam("new_kind"))
)
