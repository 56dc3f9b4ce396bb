"""Headrace works behind PgBouncer in transaction mode, and leaves nothing behind in it."""

import contextlib
import select
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import migrations
from jobs.db import postgresql as backend
from jobs.model.errors import ConfigurationError, DatabaseUnavailable
from tests.support.api_client import chat
from tests.support.batches import Batches, numbered
from tests.support.postgresql import (
    PgBouncer,
    opened,
    rows,
    through,
    write,
)
from tests.support.queue import ManualQueue
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("redis")

ADVISORY_LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
SETTINGS = "SELECT name, setting FROM pg_settings"
# This is the least that `serve` needs: one for its reservation, and two for the dispatcher.
POOL_SIZE = 3


@pytest.fixture
def pooler(postgresql):
    with PgBouncer(postgresql, POOL_SIZE) as pooler:
        yield pooler


def test_concurrent_jobs_run_through_a_pooler_and_leave_nothing_behind(pooler, database_url):
    url = through(pooler, database_url)
    with opened(url) as database, ThreadPoolExecutor(16) as threads:
        queue = ManualQueue(database, "memory://")
        job_ids = set(threads.map(lambda _: queue.submit(), range(64)))
        assert {claim.attempt.job_id for claim in queue.drain(queue.add_worker())} == job_ids

        # These open transactions take every server connection that Headrace has used.
        with contextlib.ExitStack() as others:
            for _ in range(POOL_SIZE):
                other = others.enter_context(psycopg.connect(url))
                assert other.execute(SETTINGS).fetchall() == rows(database_url, SETTINGS)
                assert other.execute("SELECT name FROM pg_prepared_statements").fetchall() == []


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("kind", ["read", "write"])
def test_every_statement_has_the_settings_and_a_deadline(request, database_url, kind, is_pooled):
    url = through(request.getfixturevalue("pooler"), database_url) if is_pooled else database_url
    with opened(url, timeout=20) as database:
        for timeout, expected in [(None, "20000"), (40, "40000"), (None, "20000")]:
            with getattr(database, kind)(timeout) as connection:
                settings = dict(connection.exec_driver_sql(SETTINGS).all())
            assert (settings["statement_timeout"], settings["jit"]) == (expected, "off")


def test_statements_are_still_prepared_without_a_pooler(database):
    for _ in range(backend.PREPARE_AFTER + 1):
        write(database)
    with database.read() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM pg_prepared_statements").scalar()


def test_migrations_and_the_reservation_leave_no_lock_in_a_pooler(pooler, empty_database_url):
    url = through(pooler, empty_database_url)
    with opened(url) as first, opened(url) as second:
        first.reserve()
        migrations.upgrade(first)
        migrations.require_current(second)
        # Each refusal must give back its connection, or the pooler would run out of them.
        for _ in range(POOL_SIZE):
            with pytest.raises(ConfigurationError, match="Another Headrace"):
                second.reserve()
    assert rows(empty_database_url, ADVISORY_LOCKS) == [(0,)]


def test_the_reservation_does_not_hold_back_vacuum(database, database_url):
    database.reserve()
    holder = "pg_stat_activity JOIN pg_locks USING (pid) WHERE locktype = 'advisory'"
    assert rows(database_url, f"SELECT backend_xmin, backend_xid FROM {holder}") == [(None, None)]


def test_a_restart_of_the_pooler_is_a_passing_outage(pooler, database_url):
    with opened(through(pooler, database_url)) as database:
        write(database)
        pooler.kill()
        with pytest.raises(DatabaseUnavailable):
            write(database)
        pooler.start()
        assert write(database)


def test_a_transaction_that_idles_too_long_behind_a_pooler_is_an_outage(pooler, database_url):
    def idle(database):
        with database.write() as connection:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 1")
            eventually(lambda: select.select([connection.connection], [], [], 0)[0], pause=0)
            raise KeyError

    with opened(through(pooler, database_url)) as database:
        with pytest.raises(DatabaseUnavailable):
            idle(database)
        assert write(database)


@pytest.mark.long
def test_serve_runs_behind_a_pooler(pooler, empty_database_url, headrace, tiny_model):
    options = "--database-url", through(pooler, empty_database_url)
    assert headrace("migrate", *options).wait() == 0
    server = headrace("serve", "--model", f"tiny={tiny_model}", "--port", 0, *options)
    client = server.client()
    batches = Batches(client.openai())
    batch = batches.create(numbered(200, max_tokens=2))
    with ThreadPoolExecutor(32) as threads:
        jobs = list(threads.map(lambda _: client.submit(chat(max_tokens=2)), range(200)))
    assert {client.ended(job)["status"] for job in jobs} == {"completed"}
    assert len(batches.files(batches.ended(batch))[0]) == 200
    assert "is waiting" not in server.output

    pooler.kill()
    assert not client.is_ready()
    pooler.start()
    eventually(client.is_ready)
    assert client.run(chat(max_tokens=2))["status"] == "completed"

    server.kill()
    eventually(lambda: rows(empty_database_url, ADVISORY_LOCKS) == [(0,)])
