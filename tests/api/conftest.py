import threading
from functools import partial

import pytest

from api.access import Access
from api.app import create_app
from api.server import serve
from api.service import Service
from headrace.listening import listen
from jobs.keys import Keys
from jobs.limits import Limits
from jobs.webhooks.guard import Guard
from jobs.webhooks.sender import Sender
from tests.support.batches import Batches
from tests.support.client import Client


@pytest.fixture
def limits():
    return Limits()


@pytest.fixture
def sender():
    return Sender(Guard(["127.0.0.1"]), timeout=60)


@pytest.fixture
def service(queue, sender, limits):
    return Service(
        queue.database,
        queue.signals,
        sender,
        limits,
        access=Access(Keys(queue.database), ["llm.example"]),
        stopping=threading.Event(),
        promised_models=[],
        models_loaded=lambda: True,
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
