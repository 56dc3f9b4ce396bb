"""The routes under /v1/batches."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.dependencies import IdempotencyKeyHeader, Service, ServiceDep, TenantDep
from api.json_body import JsonBody, request_body_docs
from api.pagination import FilterText, Page, PageLimit, list_response, page_response, whole_seconds
from api.watcher import WaitSeconds
from jobs.batches.output import read_results
from jobs.batches.store import BatchFilter, Creator
from jobs.db.records import IdempotencyKey
from jobs.model.api_requests import BatchChanges, BatchRequest, RetryRequest
from jobs.model.batch import Batch, BatchStatus
from jobs.model.batch_summary import BatchSummary
from jobs.model.job import Json
from jobs.policies.wait_reasons import WaitReason
from jobs.queue.waits import Waits

router = APIRouter(prefix="/v1/batches", tags=["Batches"])

EXAMPLE = {"input_file_id": "file-…", "endpoint": "/v1/chat/completions"}


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class BatchError(BaseModel):
    code: str
    message: str
    param: str | None
    line: int | None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class ExampleLine(BaseModel):
    job_id: str
    custom_id: str | int
    message: str | None = Field(description="The start of the error's message, for a failure.")


class CutOffCount(BaseModel):
    count: int = Field(description="The completed lines whose answer reached its token limit.")
    example: ExampleLine | None


class FailureCount(BaseModel):
    code: str
    count: int
    example: ExampleLine | None


class AnsweringWeights(BaseModel):
    model: str
    fingerprint: str


class BatchObject(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    priority: str
    paused: bool
    wait_reason: WaitReason | None
    pin_weights: bool
    fingerprints: list[AnsweringWeights] = Field(
        description="The weights that have answered lines, in the order of their first answers."
    )
    cache: bool
    fallback_models: list[str]
    fallback_after: float
    status: BatchStatus
    input_file_id: str
    retry_of: str | None
    retried_by: str | None = Field(description="The id of the latest retry of this batch.")
    completion_window: str
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    request_counts: RequestCounts
    cut_off: CutOffCount | None = Field(description="Null if an earlier release ran any line.")
    failures: list[FailureCount] | None = Field(
        description="The failed lines by error code, commonest first. Null when `cut_off` is."
    )
    usage: BatchUsage
    created_at: int
    expires_at: int | None
    estimated_finish_at: int | None
    in_progress_at: int | None
    cancelling_at: int | None
    finalizing_at: int | None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelled_at: int | None = None
    expired_at: int | None = None
    metadata: Json | None

    @classmethod
    def of(cls, batch: Batch, waits: Waits, estimated_finish_at: float | None = None) -> Self:
        values = {name: getattr(batch, name) for name in cls.model_fields if hasattr(batch, name)}
        finalizing_at = {
            BatchStatus.COMPLETED: batch.finished_at,
            BatchStatus.FINALIZING: batch.expires_at,
            BatchStatus.EXPIRED: batch.expires_at,
        }
        times = {name: value for name, value in values.items() if name.endswith("_at")}
        times.update(
            in_progress_at=batch.validated_at,
            finalizing_at=finalizing_at.get(batch.status),
            estimated_finish_at=estimated_finish_at,
        )
        if batch.status.has_ended:
            times[f"{batch.status}_at"] = batch.finished_at
        counts = RequestCounts(total=batch.total, completed=batch.completed, failed=batch.failed)
        values.update(
            {name: whole_seconds(time) for name, time in times.items()},
            priority=batch.priority.label,
            wait_reason=waits.of_batch(batch),
            fingerprints=[AnsweringWeights(model=m, fingerprint=fp) for m, fp in batch.answered_by],
            errors={"data": batch.errors} if batch.status == BatchStatus.FAILED else None,
            request_counts=counts if batch.validated_at else RequestCounts(),
            **_summary_fields(batch.whole_summary if batch.validated_at else BatchSummary()),
            usage=BatchUsage(
                input_tokens=batch.input_tokens,
                input_tokens_details={"cached_tokens": batch.cached_tokens},
                output_tokens=batch.output_tokens,
                output_tokens_details={"reasoning_tokens": batch.reasoning_tokens},
                total_tokens=batch.input_tokens + batch.output_tokens,
            ),
        )
        return cls(**values)


def _summary_fields(summary: BatchSummary | None) -> Json:
    if summary is None:
        return {"cut_off": None, "failures": None}
    fields = summary.as_json()
    failures = [{"code": code, **tally} for code, tally in fields["failures"].items()]
    return fields | {"failures": sorted(failures, key=lambda f: (-f["count"], f["code"]))}


class Results(BaseModel):
    object: Literal["list"] = "list"
    data: list[Json] = Field(description="Result lines, as in the output and error files.")
    next_cursor: str = Field(description="Pass this as `after` in the next request.")
    has_more: bool = Field(description="True if more result lines are available already.")
    done: bool = Field(description="True if the batch has ended and no lines follow these.")


@router.post("", openapi_extra=request_body_docs(BatchRequest, EXAMPLE))
def create_batch(
    service: ServiceDep,
    tenant: TenantDep,
    payload: JsonBody,
    idempotency_key: IdempotencyKeyHeader = None,
) -> BatchObject:
    request = BatchRequest.read(payload)
    key = IdempotencyKey.of(idempotency_key, request.fingerprint())
    if (batch := service.batches.replay(tenant, key)) is None:
        service.check_webhook_url(request.webhook_url)
        batch = service.batches.create(_admit(service, tenant, key), request)
    return _describe(service, batch)


@router.get("", response_model=Page[BatchObject])
def list_batches(
    service: ServiceDep,
    tenant: TenantDep,
    limit: PageLimit = 20,
    after: str | None = None,
    status: BatchStatus | None = None,
    model: FilterText = None,
    search: FilterText = None,
) -> Response:
    """List batches, newest first. `search` is any part of an id."""
    found = service.batches.newest(tenant, limit + 1, after, BatchFilter(status, model, search))
    waits = Waits(service.database)
    return page_response((BatchObject.of(batch, waits) for batch in found), limit)


@router.get("/{batch_id}")
async def get_batch(
    service: ServiceDep, tenant: TenantDep, batch_id: str, wait: WaitSeconds = 0
) -> BatchObject:
    """Return a batch. With `wait`, first wait up to that many seconds for the batch to end."""
    read = partial(service.batches.get, tenant, batch_id)
    batch = await service.watcher.wait(batch_id, read, wait)
    finish_at = await run_in_threadpool(service.forecaster.of_batch, batch)
    return await run_in_threadpool(_describe, service, batch, finish_at)


@router.post("/{batch_id}", openapi_extra=request_body_docs(BatchChanges, {"paused": True}))
def change_batch(
    service: ServiceDep, tenant: TenantDep, batch_id: str, payload: JsonBody
) -> BatchObject:
    """Pause, resume, pin or move a batch, or change its priority or completion window."""
    changes, quota = BatchChanges.read(payload), service.tenants.quota(tenant)
    batch = service.batches.change(tenant, batch_id, changes, quota, service.catalog())
    return _describe(service, batch)


@router.get("/{batch_id}/results", response_model=Results)
def get_results(
    service: ServiceDep,
    tenant: TenantDep,
    batch_id: str,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str, Query(pattern=r"^[0-9]{0,9}$")] = "",
) -> Response:
    """Return a page of the batch's results so far, in the order in which its requests ended."""
    batch, position = service.batches.get(tenant, batch_id), int(after or 0)
    found = read_results(service.database, batch, position, limit + 1)

    def lines() -> Iterator[bytes]:
        nonlocal position
        for number, line in islice(found, limit):
            position = number
            yield line

    def other_fields() -> Json:
        has_more = next(found, None) is not None
        done = batch.status.has_ended and not has_more
        return {"next_cursor": str(position), "has_more": has_more, "done": done}

    return list_response(lines(), other_fields)


@router.post("/{batch_id}/cancel")
def cancel_batch(service: ServiceDep, tenant: TenantDep, batch_id: str) -> BatchObject:
    """Cancel a batch, and keep its finished results. An ended batch is returned unchanged."""
    return _describe(service, service.batches.cancel(tenant, batch_id))


@router.post("/{batch_id}/retry", openapi_extra=request_body_docs(RetryRequest, {}))
def retry_batch(
    service: ServiceDep,
    tenant: TenantDep,
    batch_id: str,
    payload: JsonBody,
    idempotency_key: IdempotencyKeyHeader = None,
) -> BatchObject:
    """Create a new batch that reruns the unsuccessful requests of an ended batch.

    With `max_tokens`, it also reruns the requests whose answers were cut off, with that limit.
    """
    changes = RetryRequest.read(payload)
    key = IdempotencyKey.of(idempotency_key, f"{changes.fingerprint()} {batch_id!a}")
    if (batch := service.batches.replay(tenant, key)) is None:
        service.check_webhook_url(changes.webhook_url)
        batch = service.batches.retry(_admit(service, tenant, key), batch_id, changes)
    return _describe(service, batch)


def _describe(service: Service, batch: Batch, finish_at: float | None = None) -> BatchObject:
    return BatchObject.of(batch, Waits(service.database), finish_at)


def _admit(service: Service, tenant: str, key: IdempotencyKey | None) -> Creator:
    """Count one request against the tenant's rate limit, and return what a new batch needs."""
    quota = service.tenants.quota(tenant)
    service.tenants.charge_request(tenant, quota)
    return Creator(tenant, quota, service.catalog(), key)
