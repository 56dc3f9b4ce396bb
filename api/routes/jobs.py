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
from api.pagination import FilterText, Page, PageLimit, page_response
from api.streams import formatter_for
from api.streams.formatter import ServerSentEvent, StreamFormatter
from api.streams.sse import EVENT_STREAM_DOCS, EventStream, event_frames
from api.watcher import WaitSeconds
from jobs.model.api_requests import JobRequest
from jobs.model.batch import line_number
from jobs.model.batch_summary import read_custom_id
from jobs.model.bodies import read_accepted
from jobs.model.job import Job, Json, Status
from jobs.model.preview import preview_of
from jobs.model.strict_json import check, to_json
from jobs.policies.wait_reasons import WaitReason
from jobs.queue.forecast import UNKNOWN, JobForecast
from jobs.queue.store import JobFilter, ListedJob
from jobs.queue.submit import AS_JOB
from jobs.queue.waits import Waits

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
    route: str | None = Field(description="The route that chose the model, if the job named one.")
    fingerprint: str | None = Field(description="The weights that run or ran the job.")
    priority: Literal["high", "normal", "low"]
    status: Status
    created_at: float
    started_at: float | None
    finished_at: float | None
    attempts: int
    batch_id: str | None
    line: int | None = Field(description="The number of a batch's line in its file.")
    custom_id: str | int | None
    cut_off: bool | None = Field(description="Whether a token limit ended the answer, once known.")
    preview: str | None = Field(None, description="The start of the prompt, in a list that asks.")
    wait_reason: WaitReason | None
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
        has_run = job.started_at or job.status == Status.COMPLETED
        values.update(
            forecast._asdict(),
            priority=job.priority.label,
            fingerprint=job.weights if has_run else None,
            line=line_number(job.id) if job.batch_id else None,
            custom_id=read_custom_id(job.custom_id) if job.custom_id else None,
            cut_off=job.is_cut_off,
        )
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
    model: FilterText = None,
    error_code: FilterText = None,
    cut_off: bool | None = None,
    search: FilterText = None,
    order: Literal["asc", "desc"] = "desc",
    preview: bool = False,
) -> Response:
    """List jobs, newest first. The jobs of a batch are listed only if `batch_id` is given.

    `search` is any part of an id or a `custom_id`. `order=asc` gives lines in file order.
    """
    batch = service.batches.get(tenant, batch_id, "batch_id") if batch_id else None
    wanted = JobFilter(batch, status, model, error_code, cut_off, search)
    found = service.jobs.page(
        tenant, limit + 1, after, wanted, oldest_first=order == "asc", with_bodies=preview
    )
    return page_response(found, limit, partial(_dump_listed, Waits(service.database)))


def _dump_listed(waits: Waits, job: ListedJob) -> str:
    listed = JobObject.of(job, JobForecast(wait_reason=waits.of_job(job)))
    listed.preview = None if job.small_body is None else preview_of(job.small_body)
    others = listed.model_dump_json(exclude={"result"}).removesuffix("}")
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


@router.post("/{job_id}/retry", status_code=202)
def retry_job(
    service: ServiceDep,
    tenant: TenantDep,
    job_id: str,
    response: Response,
    idempotency_key: IdempotencyKeyHeader = None,
) -> JobObject:
    """Queue a new job with this job's request, model and options."""
    request = service.jobs.as_submitted(service.jobs.get_without_result(tenant, job_id))
    # A line that was refused is stored as it came, and may hold what no request may.
    check(request, (), service.limits.max_json_depth)
    return create_job(service, tenant, request, response, idempotency_key)


@router.delete("/{job_id}")
def delete_job(service: ServiceDep, tenant: TenantDep, job_id: str) -> DeletedJob:
    """Erase an ended job, with its request and result. A job in a batch cannot be erased alone."""
    service.jobs.delete(tenant, job_id)
    return DeletedJob(id=job_id)
