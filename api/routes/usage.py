"""The routes that report on the past: /v1/usage and /v1/history."""

from datetime import date
from typing import Literal

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from api.dependencies import CallerDep, ServiceDep, require_admin
from api.pagination import FilterText
from jobs.db.tables.monitoring import USAGE_COUNTS
from jobs.model.errors import Refusal
from jobs.monitoring.history import History, SpanName, read_history
from jobs.monitoring.usage import UsageFilter, read_usage

router = APIRouter(tags=["Operating"])


class DailyUsage(BaseModel):
    tenant: str
    model: str
    day: str = Field(description="The date in UTC on which the jobs completed.")
    jobs: int = Field(description="The completed jobs and batch lines.")
    input_tokens: int
    cached_tokens: int = Field(description="This many of the input tokens came from a cache.")
    output_tokens: int


class UsageList(BaseModel):
    object: Literal["list"] = "list"
    data: list[DailyUsage]


@router.get("/v1/usage")
def get_usage(
    service: ServiceDep,
    caller: CallerDep,
    since: date | None = None,
    until: date | None = None,
    tenant: FilterText = None,
    model: FilterText = None,
) -> UsageList:
    """Return a row for each tenant, model and day. Only an admin key sees other tenants."""
    if not caller.is_admin:
        if tenant and tenant != caller.tenant:
            message = "Another tenant's usage needs a key made with `headrace keys create --admin`."
            raise Refusal(message, code="admin_key_required", param="tenant", status=403)
        tenant = caller.tenant
    wanted = UsageFilter(tenant or None, model or None, since or date.min, until or date.max)
    rows = (
        key._asdict() | dict(zip(USAGE_COUNTS, counts, strict=True))
        for key, counts in read_usage(service.database, wanted).items()
    )
    return UsageList(data=[DailyUsage.model_validate(row) for row in rows])


@router.get("/v1/history", dependencies=[Depends(require_admin)])
def get_history(service: ServiceDep, span: SpanName = "hour") -> History:
    """Return the throughput, backlog and latency over time. This needs an admin key."""
    return read_history(service.database, span)
