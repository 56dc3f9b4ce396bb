"""Puts the routes together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from api import health, jobs, models
from api.errors import ErrorEnvelope, handle_errors
from api.service import Service
from jobs.bodies import BODIES
from jobs.schema import Schema
from jobs.submission import Submission


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the schemas of the bodies that the routes read for themselves."""
        document = super().openapi()
        schemas: list[type[Schema]] = [Submission, *BODIES.values()]
        _, found = models_json_schema(
            [(schema, "validation") for schema in schemas],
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
    for resource in (jobs, models, health):
        app.include_router(resource.router)
    return app
