"""The tables of webhook endpoints and deliveries, and the dataclasses of their rows."""

from dataclasses import dataclass
from enum import StrEnum

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, metadata, owned_table, partial_index
from jobs.db.database import now
from jobs.db.records import RecordType
from jobs.model.job import Json

endpoints = owned_table(
    "webhook_endpoints",
    sa.Column("updated_at", sa.Double, nullable=False),
    sa.Column("enabled", sa.Boolean, nullable=False),
    sa.Column("name", JsonText, nullable=False),
    sa.Column("url", sa.Text, nullable=False),
    sa.Column("event_types", JsonText, nullable=False),
    sa.Column("secret", sa.Text, nullable=False),
    sa.Column("old_secret", sa.Text),
    sa.Column("old_secret_expires_at", sa.Double),
)
sa.Index("webhook_endpoints_by_tenant", endpoints.c.tenant, endpoints.c.id)

# This table is both the outbox and the delivery log. It has a row per event and destination.
deliveries = sa.Table(
    "webhook_deliveries",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("event_id", Id, nullable=False),
    sa.Column("event_type", sa.Text, nullable=False),
    sa.Column("subject_id", Id, nullable=False),
    sa.Column("endpoint_id", Id),
    sa.Column("url", sa.Text, nullable=False),
    # The receiver is the endpoint's id, or else the tenant and the URL's host and port. Deliveries
    # with the same receiver share a limit on connections.
    sa.Column("receiver", Id, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    # Failed attempts are counted since the delivery was created or last replayed.
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("due_at", sa.Double),
    sa.Column("leased_until", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("attempts", JsonText, nullable=False),
)
PENDING = deliveries.c.due_at.is_not(None)
sa.Index("deliveries_by_tenant", deliveries.c.tenant, deliveries.c.id)
sa.Index("deliveries_by_status", deliveries.c.tenant, deliveries.c.status, deliveries.c.id)
partial_index("deliveries_due", PENDING, deliveries.c.receiver, deliveries.c.due_at)
partial_index(
    "deliveries_leased", deliveries.c.leased_until.is_not(None), deliveries.c.leased_until
)
partial_index("deliveries_ended", deliveries.c.finished_at.is_not(None), deliveries.c.finished_at)


@dataclass(frozen=True, slots=True)
class WebhookEndpoint:
    id: str
    created_at: float
    updated_at: float
    enabled: bool
    name: str
    url: str
    event_types: list[str]
    secret: str
    old_secret: str | None  # After a rotation, the old secret also signs events until it expires.

    @property
    def secrets(self) -> list[str]:
        return [self.secret, self.old_secret] if self.old_secret else [self.secret]


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Delivery:
    id: str
    tenant: str
    created_at: float
    event_id: str
    event_type: str
    subject_id: str
    endpoint_id: str | None
    url: str
    status: DeliveryStatus
    failures: int
    due_at: float | None
    attempts: list[Json]


ENDPOINT = RecordType(
    "webhook endpoint",
    "whe_",
    endpoints,
    WebhookEndpoint,
    computed={
        "old_secret": sa.case((endpoints.c.old_secret_expires_at > now(), endpoints.c.old_secret))
    },
)
DELIVERY = RecordType("webhook delivery", "whd_", deliveries, Delivery)
