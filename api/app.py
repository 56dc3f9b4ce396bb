"""Builds the FastAPI app from the routers."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from api.dashboard import routes as dashboard
from api.dependencies import Service, identify
from api.errors import ErrorEnvelope, add_error_handlers
from api.openapi import complete_document
from api.routes import (
    batches,
    completions,
    files,
    health,
    jobs,
    metrics,
    model_routes,
    models,
    queues,
    responses,
    uploads,
    usage,
    webhook_deliveries,
    webhook_endpoints,
    workers,
)

RESOURCES = (
    jobs,
    completions,
    responses,
    files,
    uploads,
    batches,
    webhook_endpoints,
    webhook_deliveries,
    models,
    model_routes,
    workers,
    queues,
    usage,
    metrics,
)


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return complete_document(super().openapi())


def create_app(service: Service) -> FastAPI:
    app = App(
        title="Headrace",
        version=version("headrace"),
        redoc_url=None,
        responses={"4XX": {"model": ErrorEnvelope}, "5XX": {"model": ErrorEnvelope}},
    )
    app.state.service = service
    add_error_handlers(app)
    for resource in RESOURCES:
        # `identify` authenticates the caller. It runs before the route's own dependencies, so a
        # request that fails authentication is refused before its body is read.
        app.include_router(resource.router, dependencies=[Depends(identify)])
    app.include_router(health.router)
    app.include_router(dashboard.router)
    return app
