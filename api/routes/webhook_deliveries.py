"""The routes under /v1/webhook_deliveries."""

from dataclasses import asdict
from typing import Literal, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from api.dependencies import ServiceDep, TenantDep
from api.pagination import Page, PageLimit, page_response
from jobs.db.tables.webhooks import Delivery, DeliveryStatus
from jobs.webhooks.delivery import RETRY_DELAYS

router = APIRouter(prefix="/v1/webhook_deliveries", tags=["Webhooks"])


class DeliveryAttempt(BaseModel):
    at: float
    status_code: int | None
    error: str | None = Field(description="Why the attempt got no HTTP status.")


class DeliveryObject(BaseModel):
    id: str
    object: Literal["webhook_delivery"] = "webhook_delivery"
    event_id: str = Field(description="The value of the `webhook-id` header.")
    event_type: str
    subject_id: str = Field(
        description="The id of the job, response, batch or route that the event is about."
    )
    endpoint_id: str | None = Field(description="Null if the delivery goes to a `webhook_url`.")
    url: str
    status: DeliveryStatus
    created_at: float
    next_attempt_at: float | None
    attempts: list[DeliveryAttempt]
    attempts_left: int

    @classmethod
    def of(cls, delivery: Delivery) -> Self:
        left = len(RETRY_DELAYS) + 1 - delivery.failures if delivery.due_at else 0
        derived = {"next_attempt_at": delivery.due_at, "attempts_left": left}
        return cls.model_validate(asdict(delivery) | derived)


@router.get("", response_model=Page[DeliveryObject])
def list_deliveries(
    service: ServiceDep,
    tenant: TenantDep,
    limit: PageLimit = 20,
    after: str | None = None,
    status: DeliveryStatus | None = None,
) -> Response:
    """List webhook deliveries, newest first."""
    found = service.deliveries.newest(tenant, limit + 1, after, status)
    return page_response(map(DeliveryObject.of, found), limit)


@router.get("/{delivery_id}")
def get_delivery(service: ServiceDep, tenant: TenantDep, delivery_id: str) -> DeliveryObject:
    return DeliveryObject.of(service.deliveries.get(tenant, delivery_id))


@router.post("/{delivery_id}/replay")
def replay_delivery(service: ServiceDep, tenant: TenantDep, delivery_id: str) -> DeliveryObject:
    """Queue the delivery to be sent again at once, with a fresh schedule of retries."""
    return DeliveryObject.of(service.deliveries.replay(tenant, delivery_id))
