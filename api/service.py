"""What the routes work with."""

import threading
from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from api.access import Access, Caller
from api.waiting import Watcher
from jobs.admission import Admission
from jobs.batches.store import BatchStore
from jobs.bodies import BODIES
from jobs.bodies.base import Body
from jobs.census import Census
from jobs.database import Database
from jobs.errors import Refusal
from jobs.files.store import FileStore
from jobs.fleet import Catalog, Fleet
from jobs.forecast import Forecast
from jobs.job import Job
from jobs.limits import Limits
from jobs.monitoring.journal import Notebook
from jobs.policies.order import Order
from jobs.records import Key
from jobs.signals import Signals
from jobs.store import JobStore
from jobs.submission import NewJob, Source, Submission
from jobs.tenants import Tenants
from jobs.webhooks.sender import Sender
from jobs.webhooks.store import DeliveryLog, EndpointStore


class Service:
    def __init__(
        self,
        database: Database,
        signals: Signals,
        sender: Sender,
        limits: Limits,
        *,
        access: Access,
        stopping: threading.Event,
        promised_models: list[str],
        models_loaded: Callable[[], bool],
        order: Order = Order.ARRIVAL,
    ) -> None:
        self.database = database
        self.signals = signals
        self.notebook = Notebook(database)
        self.access = access
        self.limits = limits
        census = Census(database)
        self.admission = Admission(database, census, limits, self.notebook)
        self.forecast = Forecast(database, census)
        self.tenants = Tenants(database)
        self.models_loaded = models_loaded
        self.jobs = JobStore(database, signals, order)
        self.files = FileStore(database)
        self.batches = BatchStore(database, signals, order)
        self.endpoints = EndpointStore(database, sender)
        self.deliveries = DeliveryLog(database, signals)
        self.fleet = Fleet(database)
        self.watcher = Watcher(signals, stopping)
        self._guard = sender.guard
        self._promised_models = promised_models

    def catalog(self) -> Catalog:
        return self.fleet.catalog(self._promised_models)

    def submit(
        self, tenant: str, submission: Submission, source: Source, key_header: str | None
    ) -> tuple[Job, Body]:
        """The one way in for a job that is no line of a batch."""
        body = BODIES[submission.endpoint].read(submission.body, at=source.path)
        key = Key.of(key_header, submission.fingerprint()) if key_header else None
        # A retry gets its first job even if the models on offer have changed since.
        if (job := self.jobs.replay(tenant, key)) is None:
            self.check_webhook_url(submission.webhook_url)
            terms = self.tenants.terms(tenant)
            new = NewJob.of(submission, body, tenant, terms, self.catalog(), source)
            self.admission.admit(new, terms)
            job = self.jobs.create(new, key)
        return job, body

    def check_webhook_url(self, url: str | None) -> None:
        if url is not None:
            self._guard.check_url(url, "webhook_url")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def identify(service: TheService, request: Request, bearer: Bearer) -> Caller:
    return service.access.identify(bearer.credentials if bearer else None, request.headers)


async def require_admin(caller: Annotated[Caller, Depends(identify)]) -> None:
    if not caller.is_admin:
        message = "This route needs a key made with `headrace keys create --admin`."
        raise Refusal(message, code="admin_key_required", status=403)


async def _tenant(caller: Annotated[Caller, Depends(identify)]) -> str:
    return caller.tenant


Tenant = Annotated[str, Depends(_tenant)]
KeyHeader = Annotated[str | None, Header(alias="Idempotency-Key")]
