"""Stores routes. A route is a name whose jobs are divided among several models, as for a canary."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import sqlalchemy as sa

from jobs.db.database import Database, Row, now
from jobs.db.tables.fleet import routes
from jobs.model.api_requests import RouteRequest
from jobs.model.errors import Refusal
from jobs.model.job import Json
from jobs.policies.canary import VersionStats
from jobs.queue.retirement import LOCK_MODELS

# Each submission reads every route.
MAX_ROUTES = 100
ALL_ROUTES = sa.select(routes, now().label("as_of")).order_by(routes.c.name)


@dataclass
class Route:
    """A row of the `routes` table, whose columns are explained in `jobs/db/tables/fleet.py`."""

    name: str
    tenant: str
    shares: dict[str, float]
    guard: bool
    webhook_url: str | None
    changed_at: float
    rollbacks: list[Json]
    stats: dict[str, VersionStats]
    as_of: float  # The row was read at this time.

    @classmethod
    def read(cls, row: Row) -> Self:
        values = {field.name: getattr(row, field.name) for field in fields(cls)}
        values["stats"] = {model: VersionStats(**each) for model, each in row.stats.items()}
        return cls(**values)

    @property
    def baseline(self) -> str:
        return next(iter(self.shares))

    def shares_among(self, models: Container[str]) -> dict[str, float]:
        """Return the shares in effect. A model that is no longer known gets no jobs."""
        return {model: share for model, share in self.shares.items() if model in models}


class RouteStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Route]:
        with self._database.read() as connection:
            return list(map(Route.read, connection.execute(ALL_ROUTES)))

    def get(self, name: str) -> Route:
        if name in (found := {route.name: route for route in self.all()}):
            return found[name]
        message = f"There is no route {name[:200]!r}. Routes: {', '.join(found) or 'none'}."
        raise Refusal(message, code="route_not_found", param="name", status=404)

    def put(self, tenant: str, request: RouteRequest) -> Route:
        """Create or change a route. New shares begin a new comparison of its models."""
        with self._database.write() as connection:
            rows = connection.execute(LOCK_MODELS)
            kinds = {row.name: row.kind for row in rows if row.retired_at is None}
            query = (
                sa.select(routes.c.name, routes.c.shares).order_by(routes.c.name).with_for_update()
            )
            others: dict[str, Json] = dict(connection.execute(query).all())
            earlier = others.pop(request.name, {})
            _check(request, kinds, others)
            values: dict[str, Any] = {"tenant": tenant}
            if request.guard is not None:
                values["guard"] = request.guard
            if request.webhook_url is not None:
                values["webhook_url"] = request.webhook_url or None
            if list(earlier.items()) != list(request.shares.items()):
                values.update(shares=request.shares, changed_at=now(), rollbacks=[], stats={})
            if earlier:
                connection.execute(routes.update().filter_by(name=request.name).values(values))
            else:
                first = {"name": request.name, "guard": False} | values
                connection.execute(routes.insert().values(first))
        return self.get(request.name)

    def delete(self, name: str) -> None:
        self.get(name)
        with self._database.write() as connection:
            connection.execute(routes.delete().filter_by(name=name))


def _check(
    request: RouteRequest, kinds: Mapping[str, str | None], others: Mapping[str, Json]
) -> None:
    """Refuse a route unless it leads straight to known models of one kind."""
    name, shares = request.name, request.shares
    if name in shares:
        raise _invalid_shares(
            f"The route {name} cannot lead to itself. Serve its weights under another name."
        )
    for model in shares:
        if model in others:
            raise _invalid_shares(f"{model} is a route, and a route can lead only to models.")
        if model not in kinds:
            message = f"The model {model[:200]!r} is not known. Known models: {', '.join(kinds)}."
            raise Refusal(message, code="model_not_found", param="shares", status=404)
    if len(found := {kind for model in shares if (kind := kinds[model])}) > 1:
        raise _invalid_shares(f"The models are of different kinds: {', '.join(sorted(found))}.")
    for route, other_shares in others.items():
        if name in other_shares:
            message = f"The route {route} leads to the model {name}, so that cannot be a route."
            raise Refusal(message, code="invalid_value", param="name")
    if len(others) >= MAX_ROUTES:
        raise Refusal(f"There may be {MAX_ROUTES} routes.", code="too_many_routes")


def _invalid_shares(message: str) -> Refusal:
    return Refusal(message, code="invalid_value", param="shares")
