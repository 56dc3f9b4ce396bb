"""The routes under /v1/responses. Each response is stored as a job."""

import contextlib
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from api.dependencies import Service, ServiceDep, TenantDep
from api.json_body import request_body_docs
from api.pagination import PageLimit
from api.streams.response_events import ResponseEventFormatter, response_of
from api.streams.sse import EVENT_STREAM_DOCS, EventStream, event_frames
from api.synchronous import SynchronousRequestDep
from jobs.model.bodies import AnyResponseBody, read_accepted
from jobs.model.bodies.responses import ResponseBody
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json
from jobs.model.responses_api import ENDPOINT, job_id_of, listed_input
from jobs.queue.submit import IN_BACKGROUND, SYNCHRONOUS

router = APIRouter(prefix=ENDPOINT, tags=["Responses"])

EXAMPLE = {"input": "Name three rivers.", "background": True}


@router.post(
    "", openapi_extra=request_body_docs(ResponseBody, EXAMPLE), responses=EVENT_STREAM_DOCS
)
async def create_response(request: SynchronousRequestDep) -> Response:
    """Create a response.

    With `background`, the route replies at once, and generation goes on if the client disconnects.
    """
    mode = IN_BACKGROUND if request.payload.get("background") else SYNCHRONOUS
    job, body = await request.submit(ENDPOINT, mode)
    assert isinstance(body, AnyResponseBody)
    if body.background:
        return _stream_or_json(request.service, job, body, stream=body.stream)
    return await request.respond(job, body, lambda ended: response_of(ended, body))


@router.get("/{response_id}", responses=EVENT_STREAM_DOCS)
def get_response(
    service: ServiceDep,
    tenant: TenantDep,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    job, body = _find(service, tenant, response_id)
    if not stream and job.status.has_ended:
        job = service.jobs.get(tenant, job.id)
    return _stream_or_json(service, job, body, starting_after, stream=stream)


@router.get("/{response_id}/input_items")
def list_input_items(
    service: ServiceDep,
    tenant: TenantDep,
    response_id: str,
    limit: PageLimit = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Json:
    """List the items that the model was given, with those that `previous_response_id` added."""
    job, _ = _find(service, tenant, response_id)
    items = listed_input(job.id, service.jobs.body(job))[:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        message = "after is not the id of one of this response's input items."
        raise Refusal(message, code="invalid_value", param="after")
    start = 0 if after is None else ids.index(after) + 1
    page = ids[start : start + limit]
    return {
        "object": "list",
        "data": items[start : start + limit],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": start + limit < len(items),
    }


@router.post("/{response_id}/cancel")
def cancel_response(service: ServiceDep, tenant: TenantDep, response_id: str) -> Json:
    """Cancel a response. A response that has already ended is returned unchanged."""
    job, body = _find(service, tenant, response_id)
    return response_of(service.jobs.cancel(tenant, job.id), body)


@router.delete("/{response_id}")
def delete_response(service: ServiceDep, tenant: TenantDep, response_id: str) -> Json:
    job, _ = _find(service, tenant, response_id)
    service.jobs.delete(tenant, job.id)
    return {"id": response_id, "object": "response", "deleted": True}


def _find(service: Service, tenant: str, response_id: str) -> tuple[Job, AnyResponseBody]:
    """Return the response's job, without its result, and its body.

    A line of a batch whose body cannot be read is a job, but not a response.
    """
    with contextlib.suppress(Refusal):
        job = service.jobs.get_without_result(tenant, job_id_of(response_id))
        if job.endpoint == ENDPOINT:
            body = read_accepted(ENDPOINT, service.jobs.body(job))
            assert isinstance(body, AnyResponseBody)
            return job, body
    raise Refusal("There is no response with this id.", code="response_not_found", status=404)


def _stream_or_json(
    service: Service, job: Job, body: AnyResponseBody, after: int | None = None, *, stream: bool
) -> Response:
    if stream:
        return EventStream(event_frames(service, job, ResponseEventFormatter(job, body), after))
    return JSONResponse(response_of(job, body))
