"""The routes under /v1/jobs."""

import json
from dataclasses import fields
from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Header, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.dependencies import IdempotencyKeyHeader, ServiceDep, TenantDep
from api.json_body import JsonBody, request_body_docs
from api.pagination import Page, PageLimit, page_response
from api.streams import formatter_for
from api.streams.formatter import ServerSentEvent, StreamFormatter
from api.streams.sse import EVENT_STREAM_DOCS, EventStream, event_frames
from api.watcher import WaitSeconds
from jobs.model.api_requests import JobRequest
from jobs.model.bodies import read_accepted
from jobs.model.job import Job, Json, Status
from jobs.model.strict_json import to_json
from jobs.queue.forecast import UNKNOWN, JobForecast
from jobs.queue.store import ListedJob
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
    queue_position: int | None = Field(
        description="The job at position 1 starts next. Null in lists and once the job has started."
    )
    estimated_finish_at: float | None = Field(
        description="Null in lists, and until the workers' throughput has been measured."
    )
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


@router.post("", status_code=202, openapi_extra=request_body_docs(JobRequest, EXAMPLE))
def create_job(
    service: ServiceDep,
    tenant: TenantDep,
    payload: JsonBody,
    response: Response,
    idempotency_key: IdempotencyKeyHeader = None,
) -> JobObject:
    """Queue a job. The job is stored durably before the response is sent."""
    job, _ = service.submitter.submit(tenant, JobRequest.read(payload), AS_JOB, idempotency_key)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return JobObject.of(job, service.forecaster.of_job(job))


@router.get("", response_model=Page[JobObject])
def list_jobs(
    service: ServiceDep,
    tenant: TenantDep,
    limit: PageLimit = 20,
    after: str | None = None,
    status: Status | None = None,
    batch_id: str | None = None,
) -> Response:
    """List jobs, newest first. The jobs of a batch are listed only if `batch_id` is given."""
    batch = service.batches.get(tenant, batch_id, "batch_id") if batch_id else None
    found = service.jobs.newest(tenant, limit + 1, after, status, batch)
    return page_response(found, limit, _dump_listed)


def _dump_listed(job: ListedJob) -> str:
    others = JobObject.of(job).model_dump_json(exclude={"result"}).removesuffix("}")
    result = job.result_text or "null"
    # A model may produce numbers that JSON lacks. As in a single job, they become null.
    if "NaN" in result or "Infinity" in result:
        result = to_json(json.loads(result, parse_constant=lambda _: None))
    return f'{others},"result":{result}}}'


@router.get("/{job_id}")
async def get_job(
    service: ServiceDep, tenant: TenantDep, job_id: str, wait: WaitSeconds = 0
) -> JobObject:
    """Return a job. With `wait`, first wait up to that many seconds for the job to end."""
    job = await service.watcher.wait(job_id, partial(service.jobs.get, tenant, job_id), wait)
    if job.status.has_ended:
        return JobObject.of(job)
    return JobObject.of(job, await run_in_threadpool(service.forecaster.of_job, job))


@router.get("/{job_id}/request")
def get_request(service: ServiceDep, tenant: TenantDep, job_id: str) -> Response:
    """Return the job's `endpoint` and `body`, as they were submitted."""
    job = service.jobs.get_without_result(tenant, job_id)
    request = {"endpoint": job.endpoint, "body": service.jobs.body(job)}
    # `json.dumps` escapes all non-ASCII text. That matters because the job may be an invalid line
    # of a batch, whose body can hold a lone surrogate that UTF-8 cannot encode.
    return Response(json.dumps(request), media_type="application/json")


@router.get("/{job_id}/events", response_class=Response, responses=EVENT_STREAM_DOCS)
def stream_job(
    service: ServiceDep,
    tenant: TenantDep,
    job_id: str,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> Response:
    """Follow a job as server-sent events. The last event holds the job in its final status.

    If the job's body sets `stream`, the output is also sent as it is generated.
    """
    job = service.jobs.get_without_result(tenant, job_id)
    body = service.jobs.body(job)
    # The body is validated only if it sets `stream`. An invalid line of a batch's input file is
    # stored as a job too, and its body may fail validation.
    formatter = (
        formatter_for(job, read_accepted(job.endpoint, body))
        if body.get("stream")
        else StreamFormatter()
    )
    return EventStream(event_frames(service, job, formatter, last_event_id, final_event=_job_event))


def _job_event(job: Job) -> ServerSentEvent:
    return ServerSentEvent("job", JobObject.of(job).model_dump())


@router.post("/{job_id}/cancel")
def cancel_job(service: ServiceDep, tenant: TenantDep, job_id: str) -> JobObject:
    """Cancel a job. A job that has already ended is returned unchanged."""
    return JobObject.of(service.jobs.cancel(tenant, job_id))


@router.delete("/{job_id}")
def delete_job(service: ServiceDep, tenant: TenantDep, job_id: str) -> DeletedJob:
    """Erase an ended job, with its request and result. A job in a batch cannot be erased alone."""
    service.jobs.delete(tenant, job_id)
    return DeletedJob(id=job_id)
