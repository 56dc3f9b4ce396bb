"""The routes under /v1/routes, where a route is a name whose jobs are divided among models."""

from typing import Literal, Self

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from api.dependencies import ServiceDep, TenantDep, require_admin
from api.json_body import JsonBody, request_body_docs
from jobs.model.api_requests import RouteRequest
from jobs.model.catalog import Catalog
from jobs.policies.canary import VersionStats
from jobs.queue.routes import Route

router = APIRouter(prefix="/v1/routes", tags=["Operating"], dependencies=[Depends(require_admin)])

EXAMPLE = {"name": "chat", "shares": {"chat-v1": 95, "chat-v2": 5}, "guard": True}


class RouteVersion(BaseModel):
    """One model's jobs through the route, since the route's `changed_at`."""

    model: str
    share: float = Field(description="The fraction of the route's jobs that the model gets now.")
    completed: int
    failed: int = Field(description="The failed and the expired jobs.")
    cut_off: int
    p50_seconds: float | None = Field(description="A job's running time, without its wait.")
    p95_seconds: float | None
    jobs_per_second: float
    tokens_per_second: float | None = Field(description="Output tokens per second of running time.")

    @classmethod
    def of(cls, route: Route, model: str, shares: dict[str, float]) -> Self:
        sample = route.stats.get(model, VersionStats()).all_jobs
        return cls(
            model=model,
            share=shares[model] / sum(shares.values()) if model in shares else 0,
            completed=sample.completed,
            failed=sample.failed,
            cut_off=sample.cut_off,
            p50_seconds=sample.latencies.quantile(0.5),
            p95_seconds=sample.latencies.quantile(0.95),
            jobs_per_second=sample.completed / max(route.as_of - route.changed_at, 1),
            tokens_per_second=sample.output_tokens / sample.seconds if sample.seconds else None,
        )


class Rollback(BaseModel):
    model: str
    reason: str
    at: float


class RouteObject(BaseModel):
    id: str
    object: Literal["route"] = "route"
    shares: dict[str, float]
    baseline: str
    guard: bool
    webhook_url: str | None
    changed_at: float = Field(description="When an operator last changed the shares.")
    rollbacks: list[Rollback] = Field(
        description="The canaries that the guard has since taken back."
    )
    versions: list[RouteVersion]

    @classmethod
    def of(cls, route: Route, catalog: Catalog) -> Self:
        shares = route.shares_among(catalog.names)
        rollbacks = [Rollback(**each) for each in route.rollbacks]
        models = [*route.shares, *(rollback.model for rollback in rollbacks)]
        return cls(
            id=route.name,
            shares=route.shares,
            baseline=route.baseline,
            guard=route.guard,
            webhook_url=route.webhook_url,
            changed_at=route.changed_at,
            rollbacks=rollbacks,
            versions=[RouteVersion.of(route, model, shares) for model in models],
        )


class RouteList(BaseModel):
    object: Literal["list"] = "list"
    data: list[RouteObject]


class DeletedRoute(BaseModel):
    id: str
    object: Literal["route"] = "route"
    deleted: Literal[True] = True


@router.post("", openapi_extra=request_body_docs(RouteRequest, EXAMPLE))
def put_route(service: ServiceDep, tenant: TenantDep, payload: JsonBody) -> RouteObject:
    """Create a route, or change the route that has this name. Waiting jobs keep their models."""
    request = RouteRequest.read(payload)
    service.check_webhook_url(request.webhook_url or None)
    return RouteObject.of(service.routes.put(tenant, request), service.catalog())


@router.get("")
def list_routes(service: ServiceDep) -> RouteList:
    catalog = service.catalog()
    return RouteList(data=[RouteObject.of(route, catalog) for route in service.routes.all()])


@router.get("/{name:path}")
def get_route(service: ServiceDep, name: str) -> RouteObject:
    """Return a route, with its models side by side."""
    return RouteObject.of(service.routes.get(name), service.catalog())


@router.delete("/{name:path}")
def delete_route(service: ServiceDep, name: str) -> DeletedRoute:
    service.routes.delete(name)
    return DeletedRoute(id=name)
