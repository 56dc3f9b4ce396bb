"""The FastAPI dependencies that routes share: the service, the caller and common headers."""

import threading
import time
from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from api.auth import Authenticator, Caller
from api.watcher import Watcher
from jobs.batches.store import BatchStore
from jobs.db.database import Database
from jobs.files.multipart_uploads import MultipartUploads
from jobs.files.store import FileStore
from jobs.messaging.signals import SignalBus
from jobs.metrics.journal import MetricsBuffer
from jobs.model.catalog import Catalog
from jobs.model.clock import Clock
from jobs.model.errors import Refusal
from jobs.model.limits import Limits
from jobs.policies.order import Order
from jobs.queue.admission import Admission
from jobs.queue.backlog_stats import BacklogStats
from jobs.queue.fleet import Fleet
from jobs.queue.forecast import Forecaster
from jobs.queue.routes import RouteStore
from jobs.queue.store import JobStore
from jobs.queue.submit import Submitter
from jobs.tenants.store import Tenants
from jobs.webhooks.sender import WebhookSender
from jobs.webhooks.store import DeliveryLog, EndpointStore


class Service:
    """The stores and other objects that all requests of one API process share."""

    def __init__(
        self,
        database: Database,
        signals: SignalBus,
        sender: WebhookSender,
        limits: Limits,
        *,
        authenticator: Authenticator,
        stopping: threading.Event,
        configured_models: list[str],
        unready_reason: Callable[[], str | None],
        order: Order = Order.ARRIVAL,
        stats: BacklogStats | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self.database = database
        self.signals = signals
        self.metrics = MetricsBuffer(database)
        self.authenticator = authenticator
        self.limits = limits
        stats = stats or BacklogStats(database)
        admission = Admission(database, stats, limits, self.metrics, clock)
        self.submitter = Submitter(
            database,
            signals,
            admission,
            sender.guard,
            self.catalog,
            order,
            limits.max_request_bytes,
        )
        self.forecaster = Forecaster(database, stats)
        self.tenants = Tenants(database)
        self.unready_reason = unready_reason
        self.jobs = JobStore(database, signals)
        self.files = FileStore(database)
        self.uploads = MultipartUploads(database, limits)
        self.batches = BatchStore(database, signals, order)
        self.endpoints = EndpointStore(database, sender)
        self.deliveries = DeliveryLog(database, signals)
        self.fleet = Fleet(database)
        self.routes = RouteStore(database)
        self.watcher = Watcher(signals, stopping)
        self._guard = sender.guard
        self._configured_models = configured_models

    def catalog(self) -> Catalog:
        return self.fleet.catalog(self._configured_models)

    def check_webhook_url(self, url: str | None) -> None:
        if url is not None:
            self._guard.check_url(url, "webhook_url")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
BearerDep = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def identify(service: ServiceDep, request: Request, bearer: BearerDep) -> Caller:
    return service.authenticator.identify(bearer.credentials if bearer else None, request.headers)


CallerDep = Annotated[Caller, Depends(identify)]


async def require_admin(caller: CallerDep) -> None:
    if not caller.is_admin:
        message = "This needs an admin key, made with `headrace keys create --admin`."
        raise Refusal(message, code="admin_key_required", status=403)


async def _tenant(caller: CallerDep) -> str:
    return caller.tenant


TenantDep = Annotated[str, Depends(_tenant)]
IdempotencyKeyHeader = Annotated[str | None, Header(alias="Idempotency-Key")]
