"""Sends a Celery task for each batch and webhook delivery that is due, and for retention.

Several task schedulers may run, because each leases a row before it sends the row's task.
"""

import threading
import time
from collections import Counter

import sqlalchemy as sa

from jobs.background.celery_app import CeleryApp
from jobs.background.tasks import TIME_SLICE_SECONDS, Tasks
from jobs.db.bulk import distinct_values
from jobs.db.database import Database, now
from jobs.db.leases import is_due, lease_rows
from jobs.db.tables.batches import batches
from jobs.db.tables.webhooks import PENDING, deliveries
from jobs.messaging.signals import SignalBus, Stopping, TasksDue
from jobs.model.errors import Outage

TICK_SECONDS = 0.5
# A retention task is sent when the last one's time is up, so a large deletion hardly pauses.
RETENTION_SECONDS = TIME_SLICE_SECONDS

BATCHES_AT_ONCE = 4
DELIVERIES_AT_ONCE = 256
PER_RECEIVER = 8
# THREADS is only a maximum: Celery starts a thread when a task needs it.
THREADS = DELIVERIES_AT_ONCE + 2 * BATCHES_AT_ONCE

DUE_BATCHES = (
    sa.select(batches.c.id).where(is_due(batches)).order_by(batches.c.due_at).limit(BATCHES_AT_ONCE)
)
COUNT_LEASED_BATCHES = sa.select(sa.func.count()).where(
    batches.c.due_at <= now(), batches.c.leased_until > now()
)


def due_batches(database: Database) -> list[str]:
    """Return the ids of due, unleased batches: at most BATCHES_AT_ONCE, less the number leased.

    A batch stays due while it is leased, so the leased batches can be counted from the small index
    `batches_due`.
    """
    with database.read() as connection:
        if not (batch_ids := connection.scalars(DUE_BATCHES).all()):
            return []
        busy = connection.execute(COUNT_LEASED_BATCHES).scalar_one()
    return list(batch_ids[: max(0, BATCHES_AT_ONCE - busy)])


def due_deliveries(database: Database) -> list[str]:
    """Return the ids of the due webhook deliveries for which a connection is free.

    A receiver (a webhook's destination) may use PER_RECEIVER connections. That limit drops to one
    while half of all connections are taken, so a few receivers that hang cannot take them all.
    """
    chosen: list[str] = []
    with database.read() as connection:
        if not (receivers := connection.scalars(DUE_RECEIVERS).all()):
            return []
        leased = sa.select(deliveries.c.receiver).where(deliveries.c.leased_until > now())
        busy = Counter(connection.scalars(leased))
        for receiver in receivers:
            free = DELIVERIES_AT_ONCE - busy.total() - len(chosen)
            share = PER_RECEIVER if free > DELIVERIES_AT_ONCE // 2 else 1
            if (limit := min(share - busy[receiver], free)) > 0:
                query = sa.select(deliveries.c.id).filter_by(receiver=receiver)
                query = query.where(is_due(deliveries)).order_by(deliveries.c.due_at)
                chosen += connection.scalars(query.limit(limit))
    return chosen


def _due_receivers() -> sa.Select[str]:
    """Build a query for the receivers that have a due delivery, without reading every delivery."""
    known = distinct_values(deliveries.c.receiver, PENDING).subquery()
    soonest = (
        sa.select(sa.func.min(deliveries.c.due_at))
        .where(PENDING, deliveries.c.receiver == known.c.value)
        .scalar_subquery()
    )
    query = sa.select(known.c.value).where(soonest <= now()).order_by(soonest)
    # Up to DELIVERIES_AT_ONCE of these receivers may be busy with a delivery already. Listing twice
    # as many leaves enough idle receivers to use every free connection.
    return query.limit(2 * DELIVERIES_AT_ONCE)


DUE_RECEIVERS = _due_receivers()


class TaskScheduler:
    def __init__(
        self,
        database: Database,
        signals: SignalBus,
        celery: CeleryApp,
        tasks: Tasks,
        lease_seconds: float,
        *,
        sends_webhooks: bool = True,
    ) -> None:
        self._database = database
        self._celery = celery
        self._tasks = tasks
        self._lease_seconds = lease_seconds
        self._sends_webhooks = sends_webhooks
        self._wake = threading.Event()
        self._retention_at = 0.0
        for kind in (TasksDue, Stopping):
            signals.listen(kind, lambda _: self._wake.set())

    def run(self, stopping: threading.Event) -> None:
        outage = Outage("Scheduling tasks")
        while not stopping.is_set():
            self._wake.clear()
            with outage:
                self._send_due_tasks()
            (stopping if outage.ongoing else self._wake).wait(TICK_SECONDS)

    def _send_due_tasks(self) -> None:
        database, tasks = self._database, self._tasks
        if self._sends_webhooks:
            seconds = tasks.delivery_seconds + self._lease_seconds
            for lease in lease_rows(database, deliveries, due_deliveries(database), seconds):
                self._celery.send(tasks.deliver_webhook, *lease)
        seconds = TIME_SLICE_SECONDS + self._lease_seconds
        for lease in lease_rows(database, batches, due_batches(database), seconds):
            self._celery.send(tasks.advance_batch, *lease)
        if time.monotonic() >= self._retention_at:
            self._celery.send(tasks.erase_expired)
            self._retention_at = time.monotonic() + RETENTION_SECONDS
