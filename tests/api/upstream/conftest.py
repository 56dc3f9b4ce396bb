import pytest

from gpu_worker.runtime.upstream import availability, sender
from gpu_worker.runtime.upstream.runtime import UpstreamRuntime
from gpu_worker.runtime.upstream.source import UpstreamConfig, parse_model
from gpu_worker.timing import WorkerTiming
from gpu_worker.worker import Worker
from jobs.dispatch.dispatcher import Dispatcher
from jobs.messaging.broker import Broker
from tests.support.queue import MODEL
from tests.support.upstream import ScriptedServer
from tests.support.waiting import eventually


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def start_worker(queue, server, in_background, monkeypatch):
    """Run a dispatcher, and give the test a function that starts upstream workers."""
    monkeypatch.setattr(sender, "FIRST_RETRY_SECONDS", 0.005)
    monkeypatch.setattr(availability, "FIRST_RECHECK_SECONDS", 0.02)
    monkeypatch.setattr(availability, "CHECK_SECONDS", 0.2)
    in_background(Dispatcher(queue.database, Broker("memory://"), queue.signals, 600).run)

    def start(url=server.url, *, name=MODEL, is_ready=True, **config):
        runtime = UpstreamRuntime(parse_model(f"{name}={url}"), UpstreamConfig(**config))
        timing = WorkerTiming(lease=600, grace=0)
        worker = Worker(runtime, queue.database, Broker("memory://"), queue.signals, timing)
        in_background(worker.run)
        eventually(lambda: worker.id in [each.id for each in queue.fleet.workers()])
        if is_ready:
            eventually(lambda: worker.is_ready)
        return worker

    return start


@pytest.fixture
def worker(start_worker):
    return start_worker()
