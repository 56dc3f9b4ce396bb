"""/v1/jobs"""

import json
from dataclasses import fields
from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Header, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.json_body import JsonBody, documented
from api.pages import Limit, Page
from api.service import KeyHeader, Tenant, TheService
from api.streams import script_for
from api.streams.relay import EVENT_STREAM, EventStream, relay
from api.streams.script import Event, Script
from api.waiting import Wait
from jobs.bodies import BODIES
from jobs.forecast import UNKNOWN, Prospect
from jobs.job import Job, Json
from jobs.states import Status
from jobs.submission import AS_JOB, Submission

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
    def of(cls, job: Job, prospect: Prospect = UNKNOWN) -> Self:
        values = {field.name: getattr(job, field.name) for field in fields(job)}
        values.update(prospect._asdict(), priority=job.priority.label)
        return cls(**values)


class DeletedJob(BaseModel):
    id: str
    object: Literal["job"] = "job"
    deleted: Literal[True] = True


@router.post("", status_code=202, openapi_extra=documented(Submission, EXAMPLE))
def create_job(
    service: TheService,
    tenant: Tenant,
    given: JsonBody,
    response: Response,
    key_header: KeyHeader = None,
) -> JobObject:
    """Queue a job. It is on disk before this answers."""
    job, _ = service.submit(tenant, Submission.read(given), AS_JOB, key_header)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return JobObject.of(job, service.forecast.of_job(job))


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
    return JobObject.of(job, await run_in_threadpool(service.forecast.of_job, job))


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
    script = script_for(job, BODIES[job.endpoint].read(body)) if body.get("stream") else Script()
    return EventStream(relay(service, job, script, last_event_id, finally_tell=_job_event))


def _job_event(job: Job) -> Event:
    return Event("job", JobObject.of(job).model_dump())


@router.post("/{job_id}/cancel")
def cancel_job(service: TheService, tenant: Tenant, job_id: str) -> JobObject:
    """Stop a job. One that has already ended is returned unchanged."""
    return JobObject.of(service.jobs.cancel(tenant, job_id))


@router.delete("/{job_id}")
def delete_job(service: TheService, tenant: Tenant, job_id: str) -> DeletedJob:
    """Erase a job that has ended, with its request and result."""
    service.jobs.delete(tenant, job_id)
    return DeletedJob(id=job_id)
