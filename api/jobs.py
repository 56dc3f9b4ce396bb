"""/v1/jobs"""

from dataclasses import fields
from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Header, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.json_body import JsonBody, documented
from api.pages import Page
from api.service import Tenant, TheService
from jobs.job import Job, Json
from jobs.states import Status
from jobs.submission import Submission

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
    metadata: Json
    queue_position: int | None = Field(description="1 is next. Null in lists and once started.")
    result: Json | None = Field(description="The endpoint's own response object.")
    error: JobError | None

    @classmethod
    def of(cls, job: Job, queue_position: int | None = None) -> Self:
        values = {field.name: getattr(job, field.name) for field in fields(job)}
        values.update(priority=job.priority.label, queue_position=queue_position)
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
    idempotency_key: Annotated[str | None, Header()] = None,
) -> JobObject:
    """Queue a job. It is on disk before this answers."""
    submission = Submission.read(given)
    body = submission.read_body()
    # A retry gets its first job even if the models on offer have changed since.
    job = service.store.replay(tenant, submission, idempotency_key)
    if job is None:
        model = service.fleet.resolve(body.model, service.promised_models)
        job = service.store.create(tenant, submission, model, idempotency_key)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return JobObject.of(job, service.store.queue_position(job))


@router.get("")
def list_jobs(
    service: TheService,
    tenant: Tenant,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    after: str | None = None,
    status: Status | None = None,
) -> Page[JobObject]:
    """Newest first."""
    found = service.store.newest(tenant, limit + 1, after, status)
    return Page[JobObject].of([JobObject.of(job) for job in found], limit)


@router.get("/{job_id}")
async def get_job(
    service: TheService, tenant: Tenant, job_id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0
) -> JobObject:
    """With `wait`, answers as soon as the job ends, or after that many seconds."""
    job = await service.endings.wait(job_id, partial(service.store.get, tenant, job_id), wait)
    if job.status != Status.QUEUED:
        return JobObject.of(job)
    return JobObject.of(job, await run_in_threadpool(service.store.queue_position, job))


@router.post("/{job_id}/cancel")
def cancel_job(service: TheService, tenant: Tenant, job_id: str) -> JobObject:
    """Stop a job. One that has already ended is returned unchanged."""
    return JobObject.of(service.store.cancel(tenant, job_id))


@router.delete("/{job_id}")
def delete_job(service: TheService, tenant: Tenant, job_id: str) -> DeletedJob:
    """Erase a job that has ended, with its request and result."""
    service.store.delete(tenant, job_id)
    return DeletedJob(id=job_id)
