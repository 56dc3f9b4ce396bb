"""Manages a client's webhook endpoints, and lists and replays its deliveries."""

import time
from collections.abc import Iterator
from typing import Any

from jobs.db.database import Database, now
from jobs.db.records import IdempotencyKey, Records
from jobs.db.tables.webhooks import (
    DELIVERY,
    ENDPOINT,
    Delivery,
    DeliveryStatus,
    WebhookEndpoint,
    deliveries,
    endpoints,
)
from jobs.messaging.signals import SignalBus, TasksDue
from jobs.model.api_requests import EndpointChanges, EndpointRequest
from jobs.model.errors import Refusal
from jobs.model.ids import new_id
from jobs.webhooks.sender import EventPayload, WebhookSender
from jobs.webhooks.signing import new_secret

DAY = 86_400
# Endpoints are limited, because each may add a row to the transaction that ends a job.
MAX_ENDPOINTS = 100


class EndpointStore:
    def __init__(self, database: Database, sender: WebhookSender) -> None:
        self._database = database
        self._sender = sender
        self._records = Records(database, ENDPOINT)
        self.get = self._records.get
        self.newest = self._records.page

    def create(
        self, tenant: str, request: EndpointRequest, key: IdempotencyKey | None
    ) -> WebhookEndpoint:
        if first := self._records.replay(tenant, key):
            return first
        self._sender.guard.check_url(request.url, "url")
        if len(list(self.newest(tenant, MAX_ENDPOINTS, None))) == MAX_ENDPOINTS:
            message = f"A tenant may have {MAX_ENDPOINTS} webhook endpoints."
            raise Refusal(message, code="too_many_webhook_endpoints")
        return self._records.create(
            tenant, key, **request.model_dump(), updated_at=now(), enabled=True, secret=new_secret()
        )

    def update(self, tenant: str, endpoint_id: str, changes: EndpointChanges) -> WebhookEndpoint:
        endpoint, given = self.get(tenant, endpoint_id), changes.model_dump(exclude_none=True)
        if changes.url not in (None, endpoint.url):
            self._sender.guard.check_url(given["url"], "url")
            given.setdefault("enabled", True)
        changed = {name: value for name, value in given.items() if value != getattr(endpoint, name)}
        return self._change(tenant, endpoint_id, **changed) if changed else endpoint

    def rotate_secret(self, tenant: str, endpoint_id: str, *, keep_old: bool) -> WebhookEndpoint:
        return self._change(
            tenant,
            endpoint_id,
            secret=new_secret(),
            old_secret=endpoints.c.secret if keep_old else None,
            old_secret_expires_at=now() + DAY,
        )

    def send_sample(self, tenant: str, endpoint_id: str, event_type: str) -> int:
        """Send a test event once, without recording a delivery, and return the HTTP status."""
        endpoint = self.get(tenant, endpoint_id)
        subject_id = f"{event_type.partition('.')[0]}_test"
        payload = EventPayload(new_id("evt_"), event_type, time.time(), subject_id)
        reply = self._sender.send(endpoint.url, payload, endpoint.secrets)
        if reply.status_code is None:
            raise Refusal(f"The test event was not delivered: {reply.error}", code="webhook_failed")
        return reply.status_code

    def delete(self, tenant: str, endpoint_id: str) -> None:
        self.get(tenant, endpoint_id)
        with self._database.write() as connection:
            connection.execute(endpoints.delete().where(ENDPOINT.with_id(tenant, endpoint_id)))

    def _change(self, tenant: str, endpoint_id: str, **values: Any) -> WebhookEndpoint:
        update = endpoints.update().where(ENDPOINT.with_id(tenant, endpoint_id))
        with self._database.write() as connection:
            connection.execute(update.values(**values, updated_at=now()))
        return self.get(tenant, endpoint_id)


class DeliveryLog:
    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._database = database
        self._signals = signals
        self._endpoints = Records(database, ENDPOINT)
        self._records = Records(database, DELIVERY)
        self.get = self._records.get

    def newest(
        self, tenant: str, limit: int, after: str | None, status: DeliveryStatus | None
    ) -> Iterator[Delivery]:
        filters = [deliveries.c.status == status] if status else []
        return self._records.page(tenant, limit, after, *filters)

    def replay(self, tenant: str, delivery_id: str) -> Delivery:
        """Make the delivery due again at once, with a fresh schedule of retries."""
        endpoint_id = self.get(tenant, delivery_id).endpoint_id
        if endpoint_id and not self._endpoints.get(tenant, endpoint_id).enabled:
            message = 'Its endpoint is disabled; update that with {"enabled": true} first.'
            raise Refusal(message, code="webhook_endpoint_disabled", status=409)
        update = deliveries.update().where(DELIVERY.with_id(tenant, delivery_id))
        update = update.values(
            status=DeliveryStatus.PENDING,
            failures=0,
            finished_at=None,
            due_at=now(),
            leased_until=None,
        )
        with self._database.write() as connection:
            connection.execute(update)
        replayed = self.get(tenant, delivery_id)
        self._signals.send(TasksDue())
        return replayed
