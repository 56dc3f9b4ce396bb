"""Tests of PostgreSQL as people run it: with a pooler, a failover, a silent network, a backup."""

import contextlib
import select
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy as sa

import migrations
from jobs.db import postgresql as backend
from jobs.db.bulk import bulk_insert
from jobs.db.database import Database
from jobs.db.tables.fleet import leases
from jobs.model.errors import ConfigurationError, DatabaseUnavailable, Outage, QueryFailed
from tests.support.api_client import chat, endless
from tests.support.batches import Batches, numbered
from tests.support.postgresql import PgBouncer, ReplicatedPair, open_snapshot, url_of
from tests.support.proxy import Proxy
from tests.support.queue import ManualQueue
from tests.support.servers import PostgreSQL, free_port, program
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("redis")

ADVISORY_LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
SETTINGS = "SELECT name, setting FROM pg_settings"
PASSWORD = "s3cret"
# This is the least that `serve` needs: one for its reservation, and two for the dispatcher.
POOL_SIZE = 3


def through(host, url):
    return url_of([host], url.rpartition("/")[2])


def opened(url, **options):
    return contextlib.closing(Database(url, **options))


def rows(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query).fetchall()


def write(database):
    with database.write() as connection:
        connection.execute(leases.delete())
        return connection.scalar(sa.select(sa.func.inet_server_port()))


def once_available(action):
    def attempt():
        with Outage("The test"):
            return action()

    return eventually(attempt)


@pytest.fixture
def pooler(postgresql):
    with PgBouncer(postgresql, POOL_SIZE) as pooler:
        yield pooler


@pytest.fixture
def proxy(postgresql):
    with Proxy(postgresql.port) as proxy:
        yield proxy


# Behind a pooler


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


# On a silent network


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
    assert not client.job(job)["finished_at"]


# After a failover


def test_a_read_only_server_is_left_for_the_next_host(postgresql, database_url):
    name = database_url.rpartition("/")[2]
    with PostgreSQL(primary=postgresql) as other:
        other.execute("SELECT pg_promote()")
        with opened(url_of([other, postgresql], name)) as database:
            with database.read(), database.read():  # The pool now holds two connections.
                assert write(database) == other.port
            other.configure(default_transaction_read_only="on")
            eventually(lambda: other.execute("SHOW transaction_read_only") == ("on",))
            with pytest.raises(DatabaseUnavailable, match="read-only"):
                database.ping()
            with database.read(), database.read():
                assert write(database) == postgresql.port


@pytest.mark.long
def test_the_primary_is_found_through_poolers_that_remember_the_old_roles():
    with ReplicatedPair() as pair, contextlib.ExitStack() as exits:
        poolers = [exits.enter_context(PgBouncer(server, 2)) for server in pair.servers]
        database = exits.enter_context(opened(url_of(poolers)))
        migrations.upgrade(database)
        for _ in range(2):
            pair.primary.kill()
            pair.promote()
            for pooler in poolers:
                eventually(pooler.revive)
            assert once_available(lambda: write(database)) == pair.primary.port


@pytest.mark.long
def test_serve_follows_a_promoted_standby_and_loses_nothing(headrace, tiny_model):
    with ReplicatedPair() as pair:
        options = "--database-url", url_of(pair.servers), "--port", 0
        server = headrace("serve", "--model", f"tiny={tiny_model}", *options)
        client = server.client()
        for _ in range(2):
            jobs = [client.submit(chat(max_tokens=200, ignore_eos=True)) for _ in range(10)]
            pair.primary.kill()
            # The standby answers queries, but it cannot store a job.
            assert client.get("/readyz").status_code == 503
            assert client.post_job(chat()).status_code == 503
            pair.promote()
            eventually(client.is_ready)
            assert {client.ended(job)["status"] for job in jobs} == {"completed"}
        assert server.stop() == 0


@pytest.mark.parametrize(
    "form",
    [
        "postgres://headrace@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://headrace@127.0.0.1:{port}/postgres",
        "postgresql+psycopg2://headrace:{password}@127.0.0.1:{port}/postgres",
        "postgresql://headrace:a,{password}@127.0.0.1:{port}/postgres",
        "postgresql://headrace:a,b/{password}@127.0.0.1:{port}/postgres",
        "postgresql://headrace:a,b?{password}@127.0.0.1:{port}/postgres",
        "postgresql://headrace:{password}%40%2C@127.0.0.1:{port}/postgres?sslmode=disable",
        "postgresql://headrace:{password}@127.0.0.1:{port}/postgres?application_name=a@,",
        "postgresql://headrace@127.0.0.1:{port}/postgres?options=-csearch_path%3Da,public",
        "postgresql:///postgres?user=headrace&password={password}&host=127.0.0.1&port={port}",
        "postgresql://headrace@/postgres?host=127.0.0.1:{closed}&host=127.0.0.1:{port}",
        "postgresql://headrace@/postgres?host=127.0.0.1,127.0.0.1&port={closed},{port}",
        "postgresql://headrace:a,{password}@127.0.0.1:{closed},127.0.0.1:{port}/postgres",
        "postgresql://headrace@[::1]:{closed},127.0.0.1:{port}/postgres?password={password}",
        "postgresql://127.0.0.1:{closed},127.0.0.1:{port}/postgres?user=headrace",
        "postgresql://headrace@127.0.0.1:{closed},127.0.0.1:{port}?dbname=postgres",
    ],
)
def test_each_form_of_url_connects_and_hides_its_password(postgresql, form):
    values = {"closed": free_port(), "password": PASSWORD}
    with opened(form.format(port=postgresql.port, **values)) as database, database.read() as link:
        assert link.scalar(sa.select(sa.func.current_database())) == "postgres"
    with (
        opened(form.format(port=free_port(), **values)) as database,
        pytest.raises(DatabaseUnavailable, match=r"127\.0\.0\.1") as outage,
    ):
        database.ping()
    assert PASSWORD not in str(outage.value)


@pytest.mark.parametrize("hosts", ["h1,", "h1:x,h2", "h1:1:2,h2", "h1,h2/db?port=1"])
def test_a_malformed_list_of_hosts_is_refused(hosts):
    with pytest.raises(ConfigurationError, match="--database-url") as refusal:
        Database(f"postgresql://user:{PASSWORD}@{hosts}")
    assert PASSWORD not in str(refusal.value)


# Faulty queries


@pytest.mark.stacks("embedded", "redis")
@pytest.mark.parametrize("kind", ["read", "write"])
def test_a_wrong_column_is_an_error_and_no_outage(database, kind):
    with (
        pytest.raises(QueryFailed, match="missing"),
        Outage("The test"),
        getattr(database, kind)() as connection,
    ):
        connection.exec_driver_sql("SELECT missing FROM jobs")
    database.ping()


def test_a_missing_privilege_is_an_error_and_no_outage(postgresql, database_url):
    postgresql.execute("CREATE ROLE reader LOGIN IN ROLE pg_read_all_data")
    with opened(database_url.replace("headrace@", "reader@")) as database:
        with pytest.raises(QueryFailed, match="permission denied"):
            write(database)
        with pytest.raises(QueryFailed, match="permission denied"), database.write() as connection:
            bulk_insert(connection, leases, ["name"], [("a",)])


@pytest.mark.long
@pytest.mark.stacks("embedded", "redis")
def test_a_process_ends_on_a_faulty_query(database, database_url, redis_url, headrace):
    with database.write() as connection:
        connection.exec_driver_sql("ALTER TABLE leases RENAME COLUMN holder TO renamed")
    tasks = headrace("tasks", "--database-url", database_url, "--broker-url", redis_url)
    assert tasks.wait() == 1
    assert "refused a query" in tasks.output
    assert "is waiting" not in tasks.output


# During a backup


def test_a_backup_during_a_drain_is_whole_and_disturbs_nothing(
    queue, database_url, new_postgresql_database, tmp_path
):
    dump, worker, dumped = tmp_path / "dump", queue.add_worker(), threading.Event()
    job_ids = [queue.submit() for _ in range(10)]

    def keep_draining():
        while not dumped.is_set():
            job_ids.append(queue.submit())
            queue.drain(worker, limit=1)

    with open_snapshot(database_url), ThreadPoolExecutor(1) as thread:
        draining = thread.submit(keep_draining)
        status = subprocess.call([program("pg_dump"), "-Fc", "-f", dump, database_url])
        dumped.set()
        draining.result()
        queue.drain(worker)
    assert status == 0
    assert {(queue.job(i).status, queue.job(i).attempts) for i in job_ids} == {("completed", 1)}

    restored_url = new_postgresql_database()
    subprocess.run([program("pg_restore"), "-d", restored_url, dump], check=True)
    with opened(restored_url) as restored:
        migrations.require_current(restored)
    assert {(job_id,) for job_id in job_ids[:10]} <= set(rows(restored_url, "SELECT id FROM jobs"))
