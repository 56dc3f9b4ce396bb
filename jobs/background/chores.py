"""The background tasks. Each is short, and may be lost, repeated or killed at any point."""

import time
from collections.abc import Iterator

import sqlalchemy as sa

from jobs.background.retention import Retention
from jobs.background.tickets import Ticket
from jobs.batches.tables import batches
from jobs.batches.upkeep import Upkeep
from jobs.database import Database, now
from jobs.limits import Limits
from jobs.signals import Signals, Topic
from jobs.webhooks.courier import Courier
from jobs.webhooks.sender import Sender

TURN_SECONDS = 2.0  # so that a large batch does not keep a small one waiting


class Chores:
    def __init__(
        self,
        database: Database,
        signals: Signals,
        sender: Sender,
        limits: Limits,
        retention_seconds: float,
    ) -> None:
        self.tasks = (self.advance_batch, self.deliver_webhook, self.erase_expired)
        self.delivery_seconds = sender.timeout
        self._database = database
        self._signals = signals
        self._upkeep = Upkeep(database, signals, limits)
        self._courier = Courier(database, sender)
        self._retention = Retention(database, retention_seconds)

    def advance_batch(self, batch_id: str, leased_until: float) -> None:
        this = Ticket(batch_id, leased_until).holds(batches)
        with self._database.read() as connection:
            if connection.scalar(sa.select(batches.c.id).where(this)) is None:
                return
        _take_turn(self._upkeep.steps(batch_id))
        behind_the_others = sa.case((batches.c.due_at < now(), now()), else_=batches.c.due_at)
        with self._database.write() as connection:
            release = batches.update().where(this)
            connection.execute(release.values(leased_until=None, due_at=behind_the_others))
        self._signals.send(Topic.DUE)

    def deliver_webhook(self, delivery_id: str, leased_until: float) -> None:
        self._courier.deliver(Ticket(delivery_id, leased_until))
        self._signals.send(Topic.DUE)  # its receiver has a connection free

    def erase_expired(self) -> None:
        _take_turn(self._retention.steps())


def _take_turn(steps: Iterator[None]) -> None:
    deadline = time.monotonic() + TURN_SECONDS
    for _ in steps:
        if time.monotonic() > deadline:
            break
