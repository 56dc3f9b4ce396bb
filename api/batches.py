"""/v1/batches"""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from api.batch_object import BatchObject
from api.json_body import JsonBody, documented
from api.pages import Limit, Page
from api.service import KeyHeader, Service, Tenant, TheService
from api.waiting import Wait
from jobs.batches.output import read_results
from jobs.batches.request import BatchChanges, BatchRequest, RetryRequest
from jobs.batches.store import Origin
from jobs.job import Json
from jobs.records import Key

router = APIRouter(prefix="/v1/batches", tags=["Batches"])

EXAMPLE = {"input_file_id": "file-…", "endpoint": "/v1/chat/completions"}


class Results(BaseModel):
    object: Literal["list"] = "list"
    data: list[Json] = Field(description="Lines as in the output and error files.")
    next_cursor: str = Field(description="The `after` of the next request.")
    has_more: bool = Field(description="More lines have ended already.")
    done: bool = Field(description="The batch has ended, and these are its last lines.")


@router.post("", openapi_extra=documented(BatchRequest, EXAMPLE))
def create_batch(
    service: TheService, tenant: Tenant, given: JsonBody, key_header: KeyHeader = None
) -> BatchObject:
    request = BatchRequest.read(given)
    key = Key.of(key_header, request.fingerprint())
    if (batch := service.batches.replay(tenant, key)) is None:
        service.check_webhook_url(request.webhook_url)
        batch = service.batches.create(_origin(service, tenant, key), request)
    return BatchObject.of(batch)


@router.get("")
def list_batches(
    service: TheService, tenant: Tenant, limit: Limit = 20, after: str | None = None
) -> Page[BatchObject]:
    """Newest first."""
    found = service.batches.newest(tenant, limit + 1, after)
    return Page[BatchObject].of([BatchObject.of(batch) for batch in found], limit)


@router.get("/{batch_id}")
async def get_batch(
    service: TheService, tenant: Tenant, batch_id: str, wait: Wait = 0
) -> BatchObject:
    """With `wait`, answers as soon as the batch ends, or after that many seconds."""
    read = partial(service.batches.get, tenant, batch_id)
    batch = await service.watcher.wait(batch_id, read, wait)
    return BatchObject.of(batch, await run_in_threadpool(service.forecast.of_batch, batch))


@router.post("/{batch_id}", openapi_extra=documented(BatchChanges, {"paused": True}))
def change_batch(
    service: TheService, tenant: Tenant, batch_id: str, given: JsonBody
) -> BatchObject:
    """Pause or resume it, or give it another priority or completion window."""
    changes, terms = BatchChanges.read(given), service.tenants.terms(tenant)
    return BatchObject.of(service.batches.change(tenant, batch_id, changes, terms))


@router.get("/{batch_id}/results", response_model=Results)
def get_results(
    service: TheService,
    tenant: Tenant,
    batch_id: str,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str, Query(pattern=r"^[0-9]{0,9}$")] = "",
) -> Response:
    """The lines that have ended, in the order in which they did."""
    batch, start = service.batches.get(tenant, batch_id), int(after or 0)
    found = read_results(service.database, batch, start, limit + 1)
    numbers, has_more = list(found)[:limit], len(found) > limit
    page = Results(
        data=[],
        next_cursor=str(max(numbers, default=start)),
        has_more=has_more,
        done=batch.status.has_ended and not has_more,
    )
    data = ",".join(found[number] for number in numbers)  # they are JSON already
    text = page.model_dump_json().replace('"data":[]', f'"data":[{data}]')
    return Response(text, media_type="application/json")


@router.post("/{batch_id}/cancel")
def cancel_batch(service: TheService, tenant: Tenant, batch_id: str) -> BatchObject:
    """What has finished is kept. A batch that has already ended is returned unchanged."""
    return BatchObject.of(service.batches.cancel(tenant, batch_id))


@router.post("/{batch_id}/retry", openapi_extra=documented(RetryRequest, {}))
def retry_batch(
    service: TheService,
    tenant: Tenant,
    batch_id: str,
    given: JsonBody,
    key_header: KeyHeader = None,
) -> BatchObject:
    """A new batch of the lines that did not succeed."""
    changes = RetryRequest.read(given)
    key = Key.of(key_header, f"{changes.fingerprint()} {batch_id!a}")
    if (batch := service.batches.replay(tenant, key)) is None:
        service.check_webhook_url(changes.webhook_url)
        batch = service.batches.retry(_origin(service, tenant, key), batch_id, changes)
    return BatchObject.of(batch)


def _origin(service: Service, tenant: str, key: Key | None) -> Origin:
    service.tenants.charge_request(tenant, terms := service.tenants.terms(tenant))
    return Origin(tenant, terms, service.catalog(), key)
