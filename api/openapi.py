"""Completes the OpenAPI document that FastAPI generates."""

import json

from pydantic.json_schema import models_json_schema

from jobs.model.api_requests import (
    BatchChanges,
    BatchRequest,
    CompleteUploadRequest,
    EndpointChanges,
    EndpointRequest,
    JobRequest,
    MultipartUploadRequest,
    QueueChoice,
    RetryRequest,
    RotationRequest,
    RouteRequest,
    SampleRequest,
)
from jobs.model.bodies import ENGINE_BODIES
from jobs.model.job import Json
from jobs.model.schema import Schema

REFERENCE = "#/components/schemas/{model}"

# The routes parse these bodies themselves, so FastAPI does not know their schemas.
REQUEST_SCHEMAS: list[type[Schema]] = [
    *ENGINE_BODIES.values(),
    JobRequest,
    BatchRequest,
    BatchChanges,
    RetryRequest,
    QueueChoice,
    RouteRequest,
    MultipartUploadRequest,
    CompleteUploadRequest,
    EndpointRequest,
    EndpointChanges,
    RotationRequest,
    SampleRequest,
]

# Generated clients name their classes after the document's components, so a component's name is
# public. This table maps a Python class's name to its component's name where the two differ.
PUBLIC_NAMES = {
    "BatchUsage": "Usage",
    "DeliveryAttempt": "Attempt",
    "JobRequest": "Submission",
    "ModelSnapshot": "ModelFindings",
    "QueueSnapshot": "QueueFindings",
    "Snapshot": "Findings",
}


def complete_document(generated: Json) -> Json:
    """Copy the OpenAPI document, add `REQUEST_SCHEMAS`, and rename schemas by `PUBLIC_NAMES`."""
    _, requests = models_json_schema(
        [(schema, "validation") for schema in REQUEST_SCHEMAS], ref_template=REFERENCE
    )
    schemas = generated["components"]["schemas"] | requests["$defs"]
    for name, public_name in PUBLIC_NAMES.items():
        schemas[public_name] = schemas.pop(name) | {"title": public_name}
    text = json.dumps(generated | {"components": generated["components"] | {"schemas": schemas}})
    for name, public_name in PUBLIC_NAMES.items():
        text = text.replace(_quoted_reference(name), _quoted_reference(public_name))
    document: Json = json.loads(text)
    return document


def _quoted_reference(name: str) -> str:
    return json.dumps(REFERENCE.format(model=name))
