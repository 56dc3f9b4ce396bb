"""Which workers live, and which models are known."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from jobs.database import Database, now
from jobs.errors import Refusal
from jobs.tables import RUNNING, jobs, leases, models, workers

BEATS_PER_LEASE = 5
ALIVE = workers.c.expires_at > now()


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    created_at: float
    slots: int  # of its live workers together
    workers: int


class Rates(NamedTuple):
    """Of one worker, in estimated tokens a second."""

    while_busy: float
    recent: list[float]  # for each tier, with idle time counted


class Offer(NamedTuple):
    """What a worker tells the fleet of itself."""

    model: str
    slots: int
    revision: str = ""
    rates: Rates | None = None
    kv_use: float = 0


class LiveWorker(NamedTuple):
    id: str
    model: str
    slots: int
    rate: float
    kv_use: float
    running: int


@dataclass(frozen=True, slots=True)
class Catalog:
    names: list[str]
    default: str | None

    def resolve(self, requested: str | None, param: str = "body.model") -> str:
        """The model that a request means."""
        name = self.default if requested is None else requested
        if name in self.names:
            return name
        known = f"Known models: {', '.join(self.names) or 'none, since no worker has started yet'}."
        if name is None:
            raise Refusal(
                f"{param} is required unless exactly one model is served. {known}",
                code="missing_required_parameter",
                param=param,
            )
        raise Refusal(
            f"The model {name[:200]!r} is not known. {known}",
            code="model_not_found",
            param=param,
            status=404,
        )


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database

    def announce(self, model: str) -> None:
        with self._database.write() as connection:
            self._announce(connection, model)

    def heartbeat(self, worker_id: str, offer: Offer, lease_seconds: float) -> None:
        model, slots, revision, rates, kv_use = offer
        lease: dict[str, Any] = {
            "expires_at": now() + lease_seconds,
            "revision": revision,
            "kv_use": kv_use,
        }
        if rates:
            lease.update(rate=rates.while_busy, recent_rates=rates.recent)
        insert = self._database.insert(workers).values(
            id=worker_id, model=model, slots=slots, **lease
        )
        with self._database.write() as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=lease))
            self._announce(connection, model)  # each time, in case a stray `serve` has reset all

    def leave(self, worker_id: str) -> None:
        with self._database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker_id))

    def reset(self, keep_models: Collection[str]) -> None:
        """For a process that is the whole service: whatever ran before it is gone."""
        with self._database.write() as connection:
            connection.execute(workers.delete())
            connection.execute(leases.delete())
            connection.execute(models.delete().where(models.c.name.not_in(keep_models)))

    def models(self) -> list[Model]:
        with self._database.read() as connection:
            return [Model(*row) for row in connection.execute(MODELS_WITH_SLOTS)]

    def workers(self) -> list[LiveWorker]:
        running = sa.select(sa.func.count()).where(RUNNING, jobs.c.worker_id == workers.c.id)
        query = sa.select(
            *workers.c["id", "model", "slots", "rate", "kv_use"], running.scalar_subquery()
        )
        with self._database.read() as connection:
            rows = connection.execute(query.where(ALIVE).order_by(workers.c.id))
            return list(map(LiveWorker._make, rows))

    def catalog(self, promised: Collection[str]) -> Catalog:
        """`promised` models count as served even with no worker."""
        known = self.models()
        names = [model.name for model in known]
        served = [model.name for model in known if model.slots or model.name in promised] or names
        return Catalog(names, default=served[0] if len(served) == 1 else None)

    def _announce(self, connection: sa.Connection, model: str) -> None:
        insert = self._database.insert(models).values(name=model, created_at=now())
        connection.execute(insert.on_conflict_do_nothing())


MODELS_WITH_SLOTS = (
    sa.select(models.c.name, models.c.created_at, sa.func.coalesce(sa.func.sum(workers.c.slots), 0))
    .add_columns(sa.func.count(workers.c.id))
    .outerjoin(workers, (workers.c.model == models.c.name) & ALIVE)
    .group_by(models.c.name)
    .order_by(models.c.name)
)
