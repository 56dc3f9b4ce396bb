import threading
from functools import partial

import pytest

from api.app import create_app
from api.server import serve
from api.service import Limits, Service
from api.waiting import Endings
from headrace.listening import listen
from tests.support.client import Client


@pytest.fixture
def client(queue, in_background):
    """Of a real server with no worker behind it. The test plays that part through `queue`."""
    service = Service(
        database=queue.database,
        store=queue.store,
        fleet=queue.fleet,
        endings=Endings(queue.signals, threading.Event()),
        limits=Limits(),
        promised_models=[],
        models_loaded=lambda: True,
    )
    listener = listen("127.0.0.1", 0)
    with Client(listener.getsockname()[1]) as client:
        in_background(partial(serve, create_app(service), listener))
        yield client
