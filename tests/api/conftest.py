import threading
from functools import partial

import pytest

from api.app import create_app
from api.auth import Authenticator
from api.dependencies import Service
from api.server import serve
from headrace.listening import listen
from jobs.model.limits import Limits
from jobs.queue.backlog_stats import BacklogStats
from jobs.tenants.keys import Keys
from jobs.webhooks.guard import AddressGuard
from jobs.webhooks.sender import WebhookSender
from tests.support.batches import Batches
from tests.support.client import Client


@pytest.fixture
def limits():
    return Limits()


@pytest.fixture
def sender():
    return WebhookSender(AddressGuard(["127.0.0.1"]), timeout=60)


@pytest.fixture
def service(queue, sender, limits):
    return Service(
        queue.database,
        queue.signals,
        sender,
        limits,
        authenticator=Authenticator(Keys(queue.database), ["llm.example"]),
        stopping=threading.Event(),
        promised_models=[],
        models_loaded=lambda: True,
        stats=BacklogStats(queue.database, queue.stats_clock),
        clock=queue.clock,
    )


@pytest.fixture
def app(service):
    return create_app(service)


@pytest.fixture
def client(app, in_background):
    """Of a real server with no worker behind it. The test plays that part through `queue`."""
    listener = listen("127.0.0.1", 0)
    with Client(listener.getsockname()[1]) as client:
        in_background(partial(serve, app, listener))
        yield client


@pytest.fixture
def stock(client):
    with client.openai() as stock:
        yield stock


@pytest.fixture
def batches(stock):
    return Batches(stock)
