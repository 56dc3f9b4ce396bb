"""/v1/responses. A response is a job under another name."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from api.dependencies import Service, Tenant, TheService
from api.json_body import documented
from api.streams.relay import EVENT_STREAM, EventStream, relay
from api.streams.response_events import ResponseEvents, response_of
from api.synchronous import TheSynchronousRequest
from jobs.model.bodies.responses import ResponseBody
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json
from jobs.model.responses import ENDPOINT, job_id_of
from jobs.queue.submit import IN_BACKGROUND, SYNCHRONOUS

router = APIRouter(prefix=ENDPOINT, tags=["Responses"])

EXAMPLE = {"input": "Name three rivers.", "background": True}


@router.post("", openapi_extra=documented(ResponseBody, EXAMPLE), responses=EVENT_STREAM)
async def create_response(call: TheSynchronousRequest) -> Response:
    """With `background`, it answers at once, and runs on if the caller hangs up."""
    mode = IN_BACKGROUND if call.given.get("background") else SYNCHRONOUS
    job, body = await call.submit("/v1/responses", mode)
    assert isinstance(body, ResponseBody)
    if body.background:
        return _shown(call.service, job, body, stream=body.stream)
    return await call.answer(job, body, lambda ended: response_of(ended, body))


@router.get("/{response_id}", responses=EVENT_STREAM)
def get_response(
    service: TheService,
    tenant: Tenant,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    return _shown(service, *_find(service, tenant, response_id), starting_after, stream=stream)


@router.post("/{response_id}/cancel")
def cancel_response(service: TheService, tenant: Tenant, response_id: str) -> Json:
    """One that has already ended is returned unchanged."""
    job, body = _find(service, tenant, response_id)
    return response_of(service.jobs.cancel(tenant, job.id), body)


@router.delete("/{response_id}")
def delete_response(service: TheService, tenant: Tenant, response_id: str) -> Json:
    job, _ = _find(service, tenant, response_id)
    service.jobs.delete(tenant, job.id)
    return {"id": response_id, "object": "response", "deleted": True}


def _find(service: Service, tenant: str, response_id: str) -> tuple[Job, ResponseBody]:
    try:
        if (job := service.jobs.get(tenant, job_id_of(response_id))).endpoint == ENDPOINT:
            return job, ResponseBody.read(service.jobs.body(job))
    except Refusal:
        pass
    raise Refusal("There is no response with this id.", code="response_not_found", status=404)


def _shown(
    service: Service, job: Job, body: ResponseBody, after: int | None = None, *, stream: bool
) -> Response:
    if stream:
        return EventStream(relay(service, job, ResponseEvents(job, body), after))
    return JSONResponse(response_of(job, body))
