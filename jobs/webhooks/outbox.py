"""The outbox stores each webhook event in the transaction that causes the event.

So a crash loses no event, and no event is sent before its cause has been committed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import httpx
import sqlalchemy as sa

from jobs.db.bulk import in_list
from jobs.db.database import now
from jobs.db.tables.webhooks import DELIVERY, DeliveryStatus, deliveries, endpoints
from jobs.model.ids import new_id
from jobs.model.job import Json

SUBSCRIBED = sa.select(*endpoints.c["id", "tenant", "url", "event_types"]).where(
    in_list(endpoints.c.tenant, "tenants"), endpoints.c.enabled
)


class WebhookEvent(NamedTuple):
    tenant: str
    type: str
    subject_id: str
    webhook_url: str | None


def enqueue(connection: sa.Connection, events: Sequence[WebhookEvent]) -> bool:
    """Store a delivery for each destination of each event. Return True if any was stored."""
    if not events:
        return False
    rows = list(_deliveries(connection, events))
    if rows:
        insert = deliveries.insert().values(
            created_at=now(), due_at=now(), status=DeliveryStatus.PENDING, failures=0, attempts=[]
        )
        connection.execute(insert, rows)
    return bool(rows)


def _deliveries(connection: sa.Connection, events: Sequence[WebhookEvent]) -> Iterator[Json]:
    subscribers = defaultdict(list)
    wanted = {"tenants": list({event.tenant for event in events})}
    for endpoint_id, tenant, url, event_types in connection.execute(SUBSCRIBED, wanted):
        for event_type in set(event_types):
            subscribers[tenant, event_type].append((endpoint_id, url))
    for tenant, event_type, subject_id, own_url in events:
        event_id = new_id("evt_")
        destinations = list(subscribers[tenant, event_type])
        if own_url:
            destinations.append((None, own_url))
        for endpoint_id, url in destinations:
            yield {
                "id": new_id(DELIVERY.prefix),
                "tenant": tenant,
                "event_id": event_id,
                "event_type": event_type,
                "subject_id": subject_id,
                "endpoint_id": endpoint_id,
                "url": url,
                "receiver": endpoint_id or f"{tenant} {httpx.URL(url).netloc.decode():.300}",
            }
