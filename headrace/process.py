"""Assembles a process from components: the API, the background tasks and workers.

`headrace serve` adds all three kinds, and each command of a cluster adds one kind.
"""

import contextlib
import ctypes
import gc
import ipaddress
import logging
import platform
import resource
import socket
import threading
from collections.abc import Sequence
from functools import partial
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING

import migrations
from gpu_worker.runtime.base import Runtime
from gpu_worker.runtime.engine_process import EngineProcess
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.runtime.upstream.source import AnySource, UpstreamSource
from gpu_worker.worker import Worker
from headrace.inference_options import InferenceOptions
from headrace.options import (
    AuthOptions,
    ProbeOptions,
    QueueOptions,
    RecoveryOptions,
    RetentionOptions,
    StorageOptions,
    WebhookOptions,
)
from headrace.probes import serve_probes
from headrace.sockets import listen
from headrace.supervisor import Component, run_components
from jobs.db.space import DISK_IS_FULL
from jobs.dispatch.dispatcher import Dispatcher
from jobs.messaging.broker import Broker
from jobs.messaging.signals import SignalBus
from jobs.model.errors import BrokerUnavailable, ConfigurationError, QueryFailed, Unavailable
from jobs.model.job import DEFAULT_TENANT
from jobs.model.limits import Limits
from jobs.policies.order import Order
from jobs.policies.scaling import ScalingConfig
from jobs.queue.fleet import Fleet
from jobs.queue.retirement import count_unfinished
from jobs.tenants.keys import Keys
from jobs.webhooks.guard import AddressGuard
from jobs.webhooks.sender import WebhookSender
from jobs.webhooks.signing import set_tenant_secret

if TYPE_CHECKING:
    from gpu_worker.runtime.local import LocalRuntime

log = logging.getLogger(__name__)

# Rewriting a larger database would hold up the start, so that is left to `headrace migrate`.
MAX_REWRITE_BYTES = 256 * 2**20


def prepare_keys(keys: Keys, auth: AuthOptions, address: str) -> None:
    """Store any `--admin-key`. If no key exists, require a loopback `address` or `--no-auth`."""
    if auth.admin_key and keys.adopt_admin_key(auth.admin_key).revoked_at:
        log.warning("--admin-key has been revoked, and stays so; choose another")
    if keys.any_exists():
        if auth.no_auth:
            log.warning("--no-auth has no effect: once a key exists, every call needs one")
    elif not ipaddress.ip_address(address).is_loopback:
        if not auth.no_auth:
            raise ConfigurationError(
                f"There is no API key, so anyone who can reach {address} could read every job; "
                "run `headrace keys create --tenant default`, or give --admin-key or --no-auth"
            )
        log.warning("There is no API key: whoever can reach this port can read every job")


class Process:
    def __init__(
        self,
        storage: StorageOptions,
        queueing: QueueOptions,
        recovery: RecoveryOptions | None = None,
    ) -> None:
        # `start_engines` pauses garbage collection for the imports, which are now mostly done.
        gc.freeze()
        gc.enable()
        self._queueing = queueing
        self._timing = (recovery or RecoveryOptions()).timing(queueing.lease_seconds)
        self._signals = SignalBus(queueing.broker_url)
        self._database = storage.open_database()
        self._stopping = threading.Event()
        self._components: list[Component] = [self._signals.announce_stop]
        self._required_workers: list[Worker] = []  # The process is unready while any of these is.
        if self._new_broker().is_shared:
            self._components += [self._signals.run_sender, self._signals.run_receiver]

    def join_cluster(self, *, needs_broker: bool = True) -> None:
        """Check that other processes can share the broker, and that the schema is current.

        With `needs_broker`, the broker must also be up.
        """
        if not self._new_broker().is_shared:
            raise ConfigurationError(
                "This command is one process of a cluster, and needs a --broker-url such as "
                "redis://localhost; `headrace serve` runs alone"
            )
        try:
            self._ping_broker()
        except BrokerUnavailable:
            if needs_broker:
                raise
        migrations.require_current(self._database)

    def start_standalone(self, model_names: list[str]) -> None:
        """Prepare to run the whole service in this process, and migrate the database."""
        # Lock the database against a second standalone service if it is a SQLite file, or if the
        # broker is in memory and so cannot reach any other process.
        is_alone = not self._new_broker().is_shared
        if is_alone or self._database.file:
            self._database.reserve()
        migrations.upgrade(self._database)
        self._database.space.enable_shrinking(MAX_REWRITE_BYTES)
        self._ping_broker()
        if is_alone:
            Fleet(self._database).reset(keep_models=model_names)
            with self._database.read() as connection:
                unserved = count_unfinished(connection).keys() - model_names
            for name in sorted(unserved):
                log.warning(
                    "Jobs wait for the model %r, and will run once it is served. "
                    "`headrace models retire` can move them to another model, or cancel them.",
                    name,
                )

    def add_api(
        self,
        listener: socket.socket,
        auth: AuthOptions,
        webhooks: WebhookOptions,
        limits: Limits,
        sources: Sequence[AnySource],
        order: Order = Order.ARRIVAL,
    ) -> None:
        from api.app import create_app
        from api.auth import Authenticator
        from api.dependencies import Service
        from api.server import serve

        keys, is_private = Keys(self._database), listener.family == socket.AF_UNIX
        if not is_private:
            prepare_keys(keys, auth, listener.getsockname()[0])
        service = Service(
            self._database,
            self._signals,
            self._prepare_webhooks(webhooks),
            limits,
            authenticator=Authenticator(keys, auth.allow_host or (), is_private=is_private),
            stopping=self._stopping,
            configured_models=[source.name for source in sources],
            unready_reason=self._unready_reason,
            order=order,
        )
        for source in sources:
            service.fleet.announce(source.name, is_upstream=isinstance(source, UpstreamSource))
        self._components += [partial(serve, create_app(service), listener), service.metrics.run]
        if not is_private:
            host, port, *_ = listener.getsockname()
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def add_probes(self, probes: ProbeOptions) -> None:
        if probes.health_port:
            listener = listen(probes.health_host, probes.health_port)
            self._components.append(partial(serve_probes, listener, self._probe))

    def add_tasks(
        self,
        retention: RetentionOptions,
        webhooks: WebhookOptions,
        limits: Limits,
        scaling: ScalingConfig,
        *,
        sends_webhooks: bool = True,
    ) -> None:
        from jobs.background.celery_app import CeleryApp
        from jobs.background.task_scheduler import THREADS, TaskScheduler
        from jobs.background.tasks import Tasks
        from jobs.monitoring.monitor import Monitor

        database, signals, lease = self._database, self._signals, self._queueing.lease_seconds
        sender = self._prepare_webhooks(webhooks)
        tasks = Tasks(database, signals, sender, limits, retention.retention_days * 86_400)
        celery = CeleryApp(self._queueing.broker_url, tasks.all, THREADS)
        self._components += [
            Dispatcher(database, self._new_broker(), signals, lease).run,
            TaskScheduler(
                database, signals, celery, tasks, lease, sends_webhooks=sends_webhooks
            ).run,
            celery.run_worker,
            Monitor(database, scaling, lease).run,
            database.space.run,
        ]

    def add_workers(
        self,
        sources: Sequence[AnySource],
        inference: InferenceOptions,
        engines: Sequence[EngineProcess],
        *,
        is_one_run: bool = False,
    ) -> None:
        """Add a worker for each upstream model, and one for each local model on each device.

        With `is_one_run`, a model that fails to load ends the process even under `--max-loaded`,
        once the other models have done their work.
        """
        self._add_upstream_workers([s for s in sources if isinstance(s, UpstreamSource)], inference)
        if inference.max_loaded:
            local = [source for source in sources if not isinstance(source, UpstreamSource)]
            for _, on_device in groupby(engines, key=lambda engine: engine.options.device):
                self._add_swapping_workers(local, inference, list(on_device), is_one_run)
        else:
            for engine in engines:
                self.add_runtime(self._local_runtime(inference, engine))

    def _add_swapping_workers(
        self,
        sources: list[ModelSource],
        inference: InferenceOptions,
        engines: list[EngineProcess],
        gives_up: bool,
    ) -> None:
        from gpu_worker.runtime.swappable import SwappableRuntime
        from gpu_worker.swapper import Swapper

        new_runtime = partial(self._local_runtime, inference)
        runtimes = [
            SwappableRuntime(source, engines[0].options, new_runtime, engine)
            for source, engine in zip_longest(sources, engines)
        ]
        for runtime in runtimes:
            self.add_runtime(runtime, must_be_ready=False)
        swapper = Swapper(runtimes, len(engines), self._database, self._signals, gives_up=gives_up)
        self._components.append(swapper.run)

    def _local_runtime(self, inference: InferenceOptions, engine: EngineProcess) -> "LocalRuntime":
        from gpu_worker.runtime.local import LocalRuntime
        from gpu_worker.text.image_urls import ImageLoader

        guard = AddressGuard(inference.image_allow or (), option="--image-allow")
        return LocalRuntime(
            engine,
            inference.default_max_tokens,
            inference.effort_of(engine.source.name),
            self._timing.stall,
            default_truncate=inference.default_truncate,
            image_loader=ImageLoader(guard if inference.image_urls else None),
            # Trying again at once would hold up the other models.
            retries_hung_load=not inference.max_loaded,
        )

    def _add_upstream_workers(
        self, sources: list[UpstreamSource], inference: InferenceOptions
    ) -> None:
        if not sources:
            return
        from gpu_worker.runtime.upstream.runtime import UpstreamRuntime

        # Each request in flight takes a socket, and many systems allow only 1,024 by default.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        configs = inference.upstream_configs([s.name for s in sources], self._timing.stall)
        for source in sources:
            self.add_runtime(UpstreamRuntime(source, configs[source.name]))

    def add_runtime(self, runtime: Runtime, *, must_be_ready: bool = True) -> None:
        Fleet(self._database).revive(runtime.model)
        worker = Worker(runtime, self._database, self._new_broker(), self._signals, self._timing)
        self._components.append(worker.run)
        if must_be_ready:
            self._required_workers.append(worker)

    def run(self, *extra_components: Component) -> None:
        log.info("Jobs are stored in %s", self._database.file or self._database.name)
        # Freezing keeps each full garbage collection from walking every imported object.
        gc.freeze()
        _return_large_blocks()
        try:
            run_components([*self._components, *extra_components], self._stopping)
        finally:
            self._database.close()
            # Freezing again shortens the garbage collection that runs when the interpreter exits.
            gc.freeze()

    def _prepare_webhooks(self, webhooks: WebhookOptions) -> WebhookSender:
        if webhooks.webhook_secret is not None:
            set_tenant_secret(self._database, DEFAULT_TENANT, webhooks.webhook_secret)
        return WebhookSender(AddressGuard(webhooks.webhook_allow or ()), webhooks.webhook_timeout)

    def _probe(self) -> str | None:
        """Return why a process without an API is not ready, or None if it is."""
        try:
            self._database.ping()
            if not self._database.space.has_room():
                return f"disk_full: {DISK_IS_FULL}"
        except (Unavailable, QueryFailed):
            # The error names the database's address, and the probes need no key.
            return "database_unavailable: The database cannot be used; the log has the cause."
        return self._unready_reason()

    def _unready_reason(self) -> str | None:
        reasons = (worker.unready_reason for worker in self._required_workers)
        return next(filter(None, reasons), None)

    def _new_broker(self) -> Broker:
        return Broker(self._queueing.broker_url)

    def _ping_broker(self) -> None:
        broker = self._new_broker()
        broker.ping()
        broker.close()


def _return_large_blocks() -> None:
    """Make glibc give each freed block of 2 MiB or more back to the system.

    By default it soon keeps blocks of up to 32 MiB, in a separate heap for each thread. Large
    bodies pass through several threads, so a process would hold twice the memory that it uses.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # These numbers name the settings in malloc.h.
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 2 * 2**20)
