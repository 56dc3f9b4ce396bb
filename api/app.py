"""Puts the routes together."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from pydantic.json_schema import models_json_schema

from api.dashboard import routes as dashboard
from api.dependencies import Service, identify
from api.errors import ErrorEnvelope, handle_errors
from api.routes import (
    batches,
    completions,
    files,
    health,
    jobs,
    metrics,
    models,
    queues,
    responses,
    webhook_deliveries,
    webhook_endpoints,
    workers,
)
from jobs.model.api_requests import (
    BatchChanges,
    BatchRequest,
    EndpointChanges,
    EndpointRequest,
    JobRequest,
    QueueChoice,
    RetryRequest,
    RotationRequest,
    SampleRequest,
)
from jobs.model.bodies import BODIES
from jobs.model.schema import Schema

RESOURCES = (
    *(jobs, completions, responses, files, batches),
    *(webhook_endpoints, webhook_deliveries, models, workers, queues, metrics),
)
SCHEMAS: list[type[Schema]] = [
    *BODIES.values(),
    *(JobRequest, BatchRequest, BatchChanges, RetryRequest, QueueChoice),
    *(EndpointRequest, EndpointChanges, RotationRequest, SampleRequest),
]


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the schemas of the bodies that the routes read for themselves."""
        document = super().openapi()
        _, found = models_json_schema(
            [(schema, "validation") for schema in SCHEMAS],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"] |= found["$defs"]
        return document


def create_app(service: Service) -> FastAPI:
    app = App(
        title="Headrace",
        version=version("headrace"),
        redoc_url=None,
        responses={"4XX": {"model": ErrorEnvelope}, "5XX": {"model": ErrorEnvelope}},
    )
    app.state.service = service
    handle_errors(app)
    for resource in RESOURCES:
        # It runs before a route's own dependencies, so a stranger's body is never read.
        app.include_router(resource.router, dependencies=[Depends(identify)])
    app.include_router(health.router)
    app.include_router(dashboard.router)
    return app
