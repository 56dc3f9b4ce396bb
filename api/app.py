"""Puts the routes together."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from pydantic.json_schema import models_json_schema

from api import (
    batches,
    calls,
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
from api.dashboard import routes as dashboard
from api.errors import ErrorEnvelope, handle_errors
from api.service import Service, identify
from jobs.batches.request import BatchChanges, BatchRequest, RetryRequest
from jobs.bodies import BODIES
from jobs.pauses import QueueChoice
from jobs.schema import Schema
from jobs.submission import Submission
from jobs.webhooks.request import EndpointChanges, EndpointRequest, RotationRequest, SampleRequest

RESOURCES = (
    *(jobs, calls, responses, files, batches),
    *(webhook_endpoints, webhook_deliveries, models, workers, queues, metrics),
)
SCHEMAS: list[type[Schema]] = [
    *BODIES.values(),
    *(Submission, BatchRequest, BatchChanges, RetryRequest, QueueChoice),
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
