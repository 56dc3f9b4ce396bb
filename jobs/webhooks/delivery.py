"""Makes one attempt at a webhook delivery, records it, and schedules the next attempt."""

import random
import time
from http import HTTPStatus
from typing import Any

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.leases import RowLease
from jobs.db.tables.webhooks import (
    DELIVERY,
    ENDPOINT,
    Delivery,
    DeliveryStatus,
    deliveries,
    endpoints,
)
from jobs.metrics.journal import append_totals
from jobs.metrics.series import WEBHOOK_ATTEMPTS, WEBHOOK_LAG, Totals
from jobs.webhooks.sender import EventPayload, Reply, WebhookSender
from jobs.webhooks.signing import tenant_secret

HOUR = 3600
# The delays between attempts add up to about three days.
RETRY_DELAYS = (5, 30, 120, 600, HOUR, 4 * HOUR, 12 * HOUR, 24 * HOUR, 30 * HOUR)
JITTER = 0.2
LOGGED_ATTEMPTS = 20


class Deliverer:
    def __init__(self, database: Database, sender: WebhookSender) -> None:
        self._database = database
        self._sender = sender

    def deliver(self, lease: RowLease) -> None:
        with self._database.read() as connection:
            query = sa.select(*DELIVERY.columns).where(lease.holds(deliveries))
            if (row := connection.execute(query).first()) is None:
                return
        delivery = DELIVERY.read(row)
        if destination := self._destination(delivery):
            url, secrets = destination
            payload = EventPayload(
                delivery.event_id, delivery.event_type, delivery.created_at, delivery.subject_id
            )
            reply = self._sender.send(url, payload, secrets)
            self._record(lease, delivery, url, reply, next_delay(delivery.failures, reply))
        else:
            reply = Reply(error="The endpoint is disabled or deleted.")
            self._record(lease, delivery, delivery.url, reply, None)

    def _destination(self, delivery: Delivery) -> tuple[str, list[str]] | None:
        """Return the URL and the signing secrets, or None if the endpoint is disabled or deleted.

        They are read at each attempt, so a change to the endpoint applies to pending deliveries.
        """
        if delivery.endpoint_id is None:
            return delivery.url, [tenant_secret(self._database, delivery.tenant)]
        query = sa.select(*ENDPOINT.columns).where(
            endpoints.c.id == delivery.endpoint_id, endpoints.c.enabled
        )
        with self._database.read() as connection:
            if (row := connection.execute(query).first()) is None:
                return None
        endpoint = ENDPOINT.read(row)
        return endpoint.url, endpoint.secrets

    def _record(
        self, lease: RowLease, delivery: Delivery, url: str, reply: Reply, delay: float | None
    ) -> None:
        attempt = {"at": time.time(), "status_code": reply.status_code, "error": reply.error}
        values: dict[str, Any] = {
            "url": url,
            "attempts": [*delivery.attempts, attempt][-LOGGED_ATTEMPTS:],
            "failures": delivery.failures + (not reply.succeeded),
            "leased_until": None,
        }
        if delay is None:
            status = DeliveryStatus.DELIVERED if reply.succeeded else DeliveryStatus.FAILED
            values.update(status=status, finished_at=now(), due_at=None)
        else:
            values.update(due_at=now() + delay)
        totals = Totals()
        totals.count(WEBHOOK_ATTEMPTS, "delivered" if reply.succeeded else "failed")
        if reply.succeeded:
            totals.observe(WEBHOOK_LAG, value=time.time() - delivery.created_at)
        with self._database.write() as connection:
            append_totals(connection, totals)
            connection.execute(deliveries.update().where(lease.holds(deliveries)).values(values))
            if reply.status_code == HTTPStatus.GONE and delivery.endpoint_id:
                gone = endpoints.update().filter_by(id=delivery.endpoint_id, url=url)
                connection.execute(gone.values(enabled=False, updated_at=now()))


def next_delay(earlier_failures: int, reply: Reply) -> float | None:
    """Return the seconds until the next attempt, or None if there will be no more attempts."""
    if (
        reply.succeeded
        or reply.status_code == HTTPStatus.GONE
        or earlier_failures >= len(RETRY_DELAYS)
    ):
        return None
    planned = RETRY_DELAYS[earlier_failures] * random.uniform(1 - JITTER, 1 + JITTER)
    return max(planned, min(reply.retry_after, RETRY_DELAYS[-1]))
