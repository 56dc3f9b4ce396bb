"""Wires the parts together. `serve` adds all of them; a cluster's commands add one each."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import migrations
from gpu_worker.model_source import ModelSource
from headrace.listening import listen
from headrace.options import Http, Inference, Probes, Queueing, Storage
from headrace.probes import serve_probes
from headrace.supervisor import Part, run_parts
from jobs.backlog import Backlog
from jobs.broker import Broker
from jobs.database import Database
from jobs.dispatcher import Dispatcher
from jobs.errors import BrokerUnavailable, ConfigurationError
from jobs.fleet import Fleet
from jobs.signals import Signals
from jobs.store import JobStore

log = logging.getLogger(__name__)


def open_database(storage: Storage) -> Database:
    if storage.database_url:
        return Database(storage.database_url)
    return Database.in_folder(storage.data_dir.expanduser())


class Process:
    def __init__(self, storage: Storage, queueing: Queueing) -> None:
        self._queueing = queueing
        self._signals = Signals(queueing.broker_url)
        self._database = open_database(storage)
        self._stopping = threading.Event()
        self._parts: list[Part] = []
        self._readiness: list[Callable[[], bool]] = []
        if self._new_broker().is_shared:
            self._parts += [self._signals.run_sender, self._signals.run_receiver]

    def join_cluster(self, *, needs_broker: bool = True) -> None:
        if not self._new_broker().is_shared:
            raise ConfigurationError(
                "This command is one part of a cluster, and needs a --broker-url such as "
                "redis://localhost; `headrace serve` runs alone"
            )
        try:
            self._ping_broker()
        except BrokerUnavailable:
            if needs_broker:
                raise
        migrations.require_current(self._database)

    def stand_alone(self, model_names: list[str]) -> None:
        # A broker in memory reaches no other process, so no other may share the database.
        is_alone = not self._new_broker().is_shared
        if is_alone:
            self._database.reserve()
        migrations.upgrade(self._database)
        self._ping_broker()
        if is_alone:
            Fleet(self._database).reset(keep_models=model_names)
            for name in sorted(Backlog(self._database).models_awaited() - set(model_names)):
                log.warning("Jobs wait for the model %r, and will run once it is served", name)

    def add_api(self, listener: socket.socket, http: Http, model_names: list[str]) -> None:
        from api.app import create_app
        from api.server import serve
        from api.service import Limits, Service
        from api.waiting import Endings

        fleet = Fleet(self._database)
        for name in model_names:
            fleet.announce(name)
        service = Service(
            database=self._database,
            store=JobStore(self._database, self._signals),
            fleet=fleet,
            endings=Endings(self._signals, self._stopping),
            limits=Limits(
                max_request_bytes=http.max_request_bytes, max_json_depth=http.max_json_depth
            ),
            promised_models=model_names,
            models_loaded=self._is_ready,
        )
        self._parts.append(partial(serve, create_app(service), listener))
        host, port, *_ = listener.getsockname()
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("There are no API keys: whoever can reach this port can read every job")

    def add_probes(self, probes: Probes) -> None:
        if probes.health_port:
            listener = listen(probes.health_host, probes.health_port)
            self._parts.append(partial(serve_probes, listener, self._is_ready))

    def add_dispatcher(self) -> None:
        dispatcher = Dispatcher(
            self._database, self._new_broker(), self._signals, self._queueing.lease_seconds
        )
        self._parts.append(dispatcher.run)

    def add_workers(self, sources: list[ModelSource], inference: Inference) -> None:
        """One for each model on each device. The models share a GPU's memory equally."""
        from gpu_worker.engine.devices import devices_for

        share = inference.gpu_memory_fraction / len(sources)
        for device in devices_for(inference.engine_options()):
            on_device = replace(inference, device=str(device), gpu_memory_fraction=share)
            for source in sources:
                self.add_worker(source, on_device)

    def add_worker(self, source: ModelSource, inference: Inference) -> None:
        from gpu_worker.worker import Worker  # brings in torch

        worker = Worker(
            source,
            inference.engine_options(),
            self._database,
            self._new_broker(),
            self._signals,
            lease_seconds=self._queueing.lease_seconds,
            default_max_tokens=inference.default_max_tokens,
        )
        self._parts.append(worker.run)
        self._readiness.append(lambda: worker.is_ready)

    def run(self) -> None:
        log.info("Jobs are stored in %s", self._database.file or self._database.name)
        try:
            run_parts(self._parts, self._stopping)
        finally:
            self._database.close()

    def _is_ready(self) -> bool:
        return all(is_ready() for is_ready in self._readiness)

    def _new_broker(self) -> Broker:
        return Broker(self._queueing.broker_url)

    def _ping_broker(self) -> None:
        broker = self._new_broker()
        broker.ping()
        broker.close()
