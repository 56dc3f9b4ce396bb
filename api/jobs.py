"""/v1/jobs"""

from dataclasses import fields
from functools import partial
from typing import Literal, Self

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.json_body import JsonBody, documented
from api.pages import Limit, Page
from api.service import KeyHeader, Tenant, TheService
from api.waiting import Wait
from jobs.forecast import UNKNOWN, Prospect
from jobs.job import Job, Json
from jobs.records import Key
from jobs.states import Status
from jobs.submission import NewJob, Submission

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
    submission = Submission.read(given)
    body, key = submission.read_body(), Key.of(key_header, submission.fingerprint())
    # A retry gets its first job even if the models on offer have changed since.
    if (job := service.jobs.replay(tenant, key)) is None:
        service.check_webhook_url(submission.webhook_url)
        terms = service.tenants.terms(tenant)
        new = NewJob.of(submission, body, tenant, terms, service.catalog())
        service.admission.admit(new, terms)
        job = service.jobs.create(new, key)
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
    job = await service.endings.wait(job_id, partial(service.jobs.get, tenant, job_id), wait)
    if job.status.has_ended:
        return JobObject.of(job)
    return JobObject.of(job, await run_in_threadpool(service.forecast.of_job, job))


@router.post("/{job_id}/cancel")
def cancel_job(service: TheService, tenant: Tenant, job_id: str) -> JobObject:
    """Stop a job. One that has already ended is returned unchanged."""
    return JobObject.of(service.jobs.cancel(tenant, job_id))


@router.delete("/{job_id}")
def delete_job(service: TheService, tenant: Tenant, job_id: str) -> DeletedJob:
    """Erase a job that has ended, with its request and result."""
    service.jobs.delete(tenant, job_id)
    return DeletedJob(id=job_id)
