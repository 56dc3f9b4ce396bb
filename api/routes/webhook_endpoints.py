"""The routes under /v1/webhook_endpoints, and the list of event types."""

from typing import Any, Literal, Self, get_args

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from api.dependencies import IdempotencyKeyHeader, ServiceDep, TenantDep
from api.json_body import JsonBody, request_body_docs
from api.pagination import Page, PageLimit, page_response
from jobs.db.records import IdempotencyKey
from jobs.db.tables.webhooks import WebhookEndpoint
from jobs.model.api_requests import (
    EndpointChanges,
    EndpointRequest,
    EventType,
    RotationRequest,
    SampleRequest,
)
from jobs.webhooks.signing import PREFIX

router = APIRouter(prefix="/v1", tags=["Webhooks"])

LIST_PATH, ITEM_PATH = "/webhook_endpoints", "/webhook_endpoints/{endpoint_id}"
EXAMPLE = {"name": "mine", "url": "https://example.com/hook", "event_types": ["batch.completed"]}


class EndpointObject(BaseModel):
    id: str
    object: Literal["webhook_endpoint"] = "webhook_endpoint"
    name: str
    url: str
    event_types: list[str]
    enabled: bool = Field(description="False once the receiver has answered 410.")
    created_at: int
    updated_at: int
    signing_secret_hint: str

    @classmethod
    def of(cls, endpoint: WebhookEndpoint, **more: Any) -> Self:
        return cls(
            id=endpoint.id,
            name=endpoint.name,
            url=endpoint.url,
            event_types=endpoint.event_types,
            enabled=endpoint.enabled,
            created_at=int(endpoint.created_at),
            updated_at=int(endpoint.updated_at),
            signing_secret_hint=f"{PREFIX}...{endpoint.secret[-4:]}",
            **more,
        )


class EndpointWithSecret(EndpointObject):
    signing_secret: str


class DeletedEndpoint(BaseModel):
    id: str
    object: Literal["webhook_endpoint.deleted"] = "webhook_endpoint.deleted"
    deleted: Literal[True] = True


class SampleResult(BaseModel):
    object: Literal["webhook_endpoint.test"] = "webhook_endpoint.test"
    webhook_endpoint_id: str
    event_type: str
    status_code: int
    success: Literal[True] = True


class EventTypes(BaseModel):
    object: Literal["list"] = "list"
    data: list[str]


@router.post(LIST_PATH, openapi_extra=request_body_docs(EndpointRequest, EXAMPLE))
def create_endpoint(
    service: ServiceDep,
    tenant: TenantDep,
    payload: JsonBody,
    idempotency_key: IdempotencyKeyHeader = None,
) -> EndpointWithSecret:
    """Register a webhook endpoint. Only this route and `rotate_secret` return its secret."""
    request = EndpointRequest.read(payload)
    endpoint = service.endpoints.create(
        tenant, request, IdempotencyKey.of(idempotency_key, request.fingerprint())
    )
    return EndpointWithSecret.of(endpoint, signing_secret=endpoint.secret)


@router.get(LIST_PATH, response_model=Page[EndpointObject])
def list_endpoints(
    service: ServiceDep, tenant: TenantDep, limit: PageLimit = 20, after: str | None = None
) -> Response:
    found = service.endpoints.newest(tenant, limit + 1, after)
    return page_response(map(EndpointObject.of, found), limit)


@router.get(ITEM_PATH)
def get_endpoint(service: ServiceDep, tenant: TenantDep, endpoint_id: str) -> EndpointObject:
    return EndpointObject.of(service.endpoints.get(tenant, endpoint_id))


@router.post(ITEM_PATH, openapi_extra=request_body_docs(EndpointChanges, {"enabled": True}))
def update_endpoint(
    service: ServiceDep, tenant: TenantDep, endpoint_id: str, payload: JsonBody
) -> EndpointObject:
    changes = EndpointChanges.read(payload)
    return EndpointObject.of(service.endpoints.update(tenant, endpoint_id, changes))


@router.delete(ITEM_PATH)
def delete_endpoint(service: ServiceDep, tenant: TenantDep, endpoint_id: str) -> DeletedEndpoint:
    service.endpoints.delete(tenant, endpoint_id)
    return DeletedEndpoint(id=endpoint_id)


@router.post(f"{ITEM_PATH}/rotate_secret", openapi_extra=request_body_docs(RotationRequest, {}))
def rotate_secret(
    service: ServiceDep, tenant: TenantDep, endpoint_id: str, payload: JsonBody
) -> EndpointWithSecret:
    keep_old = RotationRequest.read(payload).keep_old_secret_active_for_24_hours
    endpoint = service.endpoints.rotate_secret(tenant, endpoint_id, keep_old=keep_old)
    return EndpointWithSecret.of(endpoint, signing_secret=endpoint.secret)


@router.post(
    f"{ITEM_PATH}/test",
    openapi_extra=request_body_docs(SampleRequest, {"event_type": "batch.completed"}),
)
def send_test_event(
    service: ServiceDep, tenant: TenantDep, endpoint_id: str, payload: JsonBody
) -> SampleResult:
    """Send a signed sample event at once, and return the receiver's HTTP status."""
    event_type = SampleRequest.read(payload).event_type
    status = service.endpoints.send_sample(tenant, endpoint_id, event_type)
    return SampleResult(webhook_endpoint_id=endpoint_id, event_type=event_type, status_code=status)


@router.get("/webhook_event_types")
async def list_event_types() -> EventTypes:
    return EventTypes(data=list(get_args(EventType)))
