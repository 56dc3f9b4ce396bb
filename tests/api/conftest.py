import json
import threading
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from api.app import create_app
from api.auth import Authenticator
from api.dependencies import Service
from api.server import serve
from headrace import cli as headrace_cli
from headrace.sockets import listen
from jobs.model.limits import Limits
from jobs.queue.backlog_stats import BacklogStats
from jobs.tenants.keys import Keys
from jobs.webhooks.guard import AddressGuard
from jobs.webhooks.sender import WebhookSender
from tests.support.api_client import Client
from tests.support.batches import Batches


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
        configured_models=[],
        unready_reason=lambda: None,
        stats=BacklogStats(queue.database, queue.stats_clock),
        clock=queue.clock,
    )


@pytest.fixture(scope="module")
def shared_server():
    """Serve one app to all of a module's tests, because building and stopping an app are slow."""
    app, listener, stopping = create_app(None), listen("127.0.0.1", 0), threading.Event()
    thread = threading.Thread(target=serve, args=(app, listener, stopping))
    port = listener.getsockname()[1]
    thread.start()
    yield SimpleNamespace(app=app, port=port)
    stopping.set()
    thread.join()


@pytest.fixture
def app(shared_server, service):
    """Return the shared app, connected to this test's own service and database."""
    shared_server.app.state.service = service
    return shared_server.app


@pytest.fixture
def client(shared_server, app):
    """Return a client of a real API server. This fixture starts no worker."""
    with Client(shared_server.port) as client:
        yield client


@pytest.fixture
def openai_client(client):
    with client.openai() as openai_client:
        yield openai_client


@pytest.fixture
def batches(openai_client):
    return Batches(openai_client)


@pytest.fixture
def command(client):
    """Give the test a function that runs a client command on the API, and returns its output."""

    def run(*arguments):
        env = {"HEADRACE_URL": str(client.base_url)}
        result = CliRunner().invoke(headrace_cli.app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run
