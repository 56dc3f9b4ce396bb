"""Sends a task for whatever SQL says is due. Any number of schedulers may run."""

import threading
import time

from jobs.background.celery_app import CeleryApp
from jobs.background.chores import TURN_SECONDS, Chores
from jobs.background.due import due_batches, due_deliveries
from jobs.background.tickets import lease
from jobs.batches.tables import batches
from jobs.database import Database
from jobs.outage import Outage
from jobs.signals import Signals, Topic
from jobs.webhooks.tables import deliveries

TICK_SECONDS = 0.5
RETENTION_SECONDS = 5.0


class Scheduler:
    def __init__(
        self,
        database: Database,
        signals: Signals,
        celery: CeleryApp,
        chores: Chores,
        lease_seconds: float,
        *,
        sends_webhooks: bool = True,
    ) -> None:
        self._database = database
        self._celery = celery
        self._chores = chores
        self._lease_seconds = lease_seconds
        self._sends_webhooks = sends_webhooks
        self._wake = threading.Event()
        self._retention_at = 0.0
        signals.listen(Topic.DUE, lambda _: self._wake.set())

    def run(self, stopping: threading.Event) -> None:
        outage = Outage("Scheduling tasks")
        while not stopping.is_set():
            self._wake.clear()
            with outage:
                self._send_what_is_due()
            (stopping if outage.ongoing else self._wake).wait(TICK_SECONDS)

    def _send_what_is_due(self) -> None:
        database, chores = self._database, self._chores
        if self._sends_webhooks:
            seconds = chores.delivery_seconds + self._lease_seconds
            for ticket in lease(database, deliveries, due_deliveries(database), seconds):
                self._celery.send(chores.deliver_webhook, *ticket)
        seconds = TURN_SECONDS + self._lease_seconds
        for ticket in lease(database, batches, due_batches(database), seconds):
            self._celery.send(chores.advance_batch, *ticket)
        if time.monotonic() >= self._retention_at:
            self._celery.send(chores.erase_expired)
            self._retention_at = time.monotonic() + RETENTION_SECONDS
