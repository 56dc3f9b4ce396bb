"""Every query has a deadline, also on a network that has gone silent."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs.db.bulk import bulk_insert
from jobs.db.tables.fleet import leases
from jobs.model.errors import DatabaseUnavailable
from tests.support.api_client import chat, endless
from tests.support.postgresql import (
    once_available,
    opened,
    through,
    write,
)
from tests.support.proxy import Proxy

pytestmark = pytest.mark.stacks("redis")


@pytest.fixture
def proxy(postgresql):
    with Proxy(postgresql.port) as proxy:
        yield proxy


def read(database, go_silent):
    with database.read() as connection:
        go_silent()
        connection.execute(leases.select())


def begin(database, go_silent):
    go_silent()
    with database.write(timeout=3600):
        pass


def commit(database, go_silent):
    with database.write() as connection:
        connection.execute(leases.delete())
        go_silent()


def roll_back(database, go_silent):
    with database.write():
        go_silent()
        raise KeyError


def copy(database, go_silent, count=1):
    def endangered_rows():
        go_silent()
        yield from ((str(number), "x" * 2**20, 0) for number in range(count))

    with database.write() as connection:
        bulk_insert(connection, leases, ["name", "holder", "expires_at"], endangered_rows())


def copy_more_than_sockets_buffer(database, go_silent):
    copy(database, go_silent, count=32)


def reserve(database, go_silent):
    go_silent()
    database.reserve()


def connect(database, go_silent):
    database.close()
    go_silent()
    database.ping()


def test_every_kind_of_query_ends_on_a_silent_network(postgresql, database_url):
    def check(action):
        with (
            Proxy(postgresql.port) as proxy,
            opened(through(proxy, database_url), timeout=1) as database,
        ):
            once_available(lambda: write(database))
            with contextlib.ExitStack() as silence, pytest.raises(DatabaseUnavailable) as outage:
                action(database, lambda: silence.enter_context(proxy.silent()))
            assert "timeout" in str(outage.value), action
            once_available(lambda: write(database))

    actions = read, begin, commit, roll_back, copy, copy_more_than_sockets_buffer, reserve, connect
    # The actions spend their time waiting, so they run side by side.
    with ThreadPoolExecutor(len(actions)) as threads:
        list(threads.map(check, actions))


def test_the_server_cancels_a_slow_statement_at_its_deadline(database):
    with (
        pytest.raises(DatabaseUnavailable, match="statement timeout"),
        database.read(timeout=0.05) as connection,
    ):
        connection.exec_driver_sql("SELECT pg_sleep(60)")


@pytest.mark.long
def test_a_worker_reports_silence_resumes_and_obeys_sigterm(
    proxy, database_url, redis_url, headrace, tiny_model
):
    broker, model = ("--broker-url", redis_url), ("--model", f"tiny={tiny_model}")
    api = headrace("api", "--database-url", database_url, "--port", 0, *broker, "--model", "tiny")
    headrace("tasks", "--database-url", database_url, *broker)
    options = "--database-url", through(proxy, database_url), "--database-timeout", 1
    worker = headrace("worker", *options, *broker, *model)
    client = api.client()
    job = client.started(client.submit(endless()))

    with proxy.silent():
        worker.wait_for(r"is waiting\. Cannot use the database .*timeout")
    worker.wait_for("has resumed")
    assert client.run(chat(max_tokens=2))["status"] == "completed"

    with proxy.silent():
        assert worker.stop() == 0
    assert "Stopping. A second signal" in worker.output
    assert not client.job(job)["finished_at"]
