"""Parses a request's body as JSON, whatever its Content-Type, and limits its size and depth."""

from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from api.dependencies import ServiceDep
from jobs.model.errors import Refusal
from jobs.model.job import Json
from jobs.model.strict_json import read_object


async def _read(request: Request, service: ServiceDep) -> Json:
    limit = service.limits.max_request_bytes
    too_large = Refusal(
        f"The request is larger than {limit:,} bytes (--max-request-bytes).",
        code="request_too_large",
        status=413,
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limit:
            raise too_large
    return await run_in_threadpool(read_object, bytes(raw) or b"{}", service.limits.max_json_depth)


JsonBody = Annotated[Json, Depends(_read)]


def request_body_docs(schema: type[BaseModel], example: Json) -> dict[str, Any]:
    """Return a route's `openapi_extra`, which documents the request body's schema and an example.

    FastAPI cannot infer the schema, because the routes parse their JSON bodies themselves.
    """
    content = {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}
