import contextlib
from types import SimpleNamespace

import pytest

from tests.support.servers import free_port

SECRET = "whsec_c2lnbnMgdGhlIHRlc3RzJyBldmVudHM="


@pytest.fixture
def service(database_url, broker, headrace, tiny_model, tmp_path):
    """The whole service as real processes. `tasks` is the one that runs the Celery worker."""
    model = f"gpt-4o-mini={tiny_model}"
    env = {
        "HEADRACE_WEBHOOK_SECRET": SECRET,
        "HEADRACE_WEBHOOK_ALLOW": "127.0.0.1",
        "HEADRACE_WEBHOOK_TIMEOUT": "4",
        "HEADRACE_LEASE_SECONDS": "3",
        "HEADRACE_MAX_BATCH_SIZE": "4",
        "HEADRACE_MODEL": model,
        "HEADRACE_PORT": str(free_port()),
    }
    service = SimpleNamespace(secret=SECRET, env=env, broker=broker)
    with contextlib.ExitStack() as stack:
        if broker is None:
            env["HEADRACE_DATA_DIR"] = str(tmp_path / "data")
            service.start_tasks = lambda: headrace("serve", env=env)
            service.tasks = api = service.start_tasks()
        else:
            env["HEADRACE_DATABASE_URL"] = database_url
            env["HEADRACE_BROKER_URL"] = broker.url
            service.start_tasks = lambda: headrace("tasks", env=env)
            service.tasks, api = service.start_tasks(), headrace("api", env=env)
            service.worker = headrace("worker", env=env)
        service.client = api.client()
        service.stock = stack.enter_context(service.client.openai())
        yield service
