"""/v1/jobs"""

import json
from dataclasses import fields
from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Header, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.dependencies import KeyHeader, Tenant, TheService
from api.json_body import JsonBody, documented
from api.pagination import Limit, Page
from api.streams import formatter_for
from api.streams.formatter import ServerSentEvent, StreamFormatter
from api.streams.relay import EVENT_STREAM, EventStream, relay
from api.watcher import Wait
from jobs.model.api_requests import JobRequest
from jobs.model.bodies import BODIES
from jobs.model.job import Job, Json, Status
from jobs.queue.forecast import UNKNOWN, JobForecast
from jobs.queue.submit import AS_JOB

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])

EXAMPLE = {"body": {"messages": [{"role": "user", "content": "Name three rivers."}]}}


class JobError(BaseModel):
    code: str
    message: str


class JobObject(BaseModel):
    id: str
    object: Literal["job"] = "job"
    endpoint: str
    model: str
    priority: Literal["high", "normal", "low"]
    status: Status
    created_at: float
    started_at: float | None
    finished_at: float | None
    attempts: int
    batch_id: str | None
    metadata: Json
    queue_position: int | None = Field(description="1 is next. Null in lists and once started.")
    estimated_finish_at: float | None = Field(description="Null in lists, and until measured.")
    result: Json | None = Field(description="The endpoint's own response object.")
    error: JobError | None

    @classmethod
    def of(cls, job: Job, forecast: JobForecast = UNKNOWN) -> Self:
        values = {field.name: getattr(job, field.name) for field in fields(job)}
        values.update(forecast._asdict(), priority=job.priority.label)
        return cls(**values)


class DeletedJob(BaseModel):
    id: str
    object: Literal["job"] = "job"
    deleted: Literal[True] = True


@router.post("", status_code=202, openapi_extra=documented(JobRequest, EXAMPLE))
def create_job(
    service: TheService,
    tenant: Tenant,
    given: JsonBody,
    response: Response,
    key_header: KeyHeader = None,
) -> JobObject:
    """Queue a job. It is on disk before this answers."""
    job, _ = service.submitter.submit(tenant, JobRequest.read(given), AS_JOB, key_header)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return JobObject.of(job, service.forecaster.of_job(job))


@router.get("")
def list_jobs(
    service: TheService,
    tenant: Tenant,
    limit: Limit = 20,
    after: str | None = None,
    status: Status | None = None,
    batch_id: str | None = None,
) -> Page[JobObject]:
    """Newest first. A batch's lines are listed only with its `batch_id`."""
    if batch_id:
        service.batches.get(tenant, batch_id, "batch_id")
    found = service.jobs.newest(tenant, limit + 1, after, status, batch_id)
    return Page[JobObject].of([JobObject.of(job) for job in found], limit)


@router.get("/{job_id}")
async def get_job(service: TheService, tenant: Tenant, job_id: str, wait: Wait = 0) -> JobObject:
    """With `wait`, answers as soon as the job ends, or after that many seconds."""
    job = await service.watcher.wait(job_id, partial(service.jobs.get, tenant, job_id), wait)
    if job.status.has_ended:
        return JobObject.of(job)
    return JobObject.of(job, await run_in_threadpool(service.forecaster.of_job, job))


@router.get("/{job_id}/request")
def get_request(service: TheService, tenant: Tenant, job_id: str) -> Response:
    """Its `endpoint` and `body`, as they were given."""
    job = service.jobs.get(tenant, job_id)
    request = {"endpoint": job.endpoint, "body": service.jobs.body(job)}
    # In ASCII, since a line that was refused may hold what UTF-8 cannot.
    return Response(json.dumps(request), media_type="application/json")


@router.get("/{job_id}/events", response_class=Response, responses=EVENT_STREAM)
def stream_job(
    service: TheService,
    tenant: Tenant,
    job_id: str,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> Response:
    """Its endpoint's stream, if its body asks for one, and then the event `job` when it ends."""
    job = service.jobs.get(tenant, job_id)
    body = service.jobs.body(job)
    # A line that was refused is a job too, and its body cannot be read.
    formatter = (
        formatter_for(job, BODIES[job.endpoint].read(body))
        if body.get("stream")
        else StreamFormatter()
    )
    return EventStream(relay(service, job, formatter, last_event_id, finally_tell=_job_event))


def _job_event(job: Job) -> ServerSentEvent:
    return ServerSentEvent("job", JobObject.of(job).model_dump())


@router.post("/{job_id}/cancel")
def cancel_job(service: TheService, tenant: Tenant, job_id: str) -> JobObject:
    """Stop a job. One that has already ended is returned unchanged."""
    return JobObject.of(service.jobs.cancel(tenant, job_id))


@router.delete("/{job_id}")
def delete_job(service: TheService, tenant: Tenant, job_id: str) -> DeletedJob:
    """Erase a job that has ended, with its request and result."""
    service.jobs.delete(tenant, job_id)
    return DeletedJob(id=job_id)
