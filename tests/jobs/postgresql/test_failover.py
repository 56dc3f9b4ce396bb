"""A URL may list several hosts, and a process follows the one that accepts writes."""

import contextlib

import pytest
import sqlalchemy as sa

import migrations
from jobs.db.database import Database
from jobs.model.errors import ConfigurationError, DatabaseUnavailable
from tests.support.api_client import chat
from tests.support.postgresql import (
    PgBouncer,
    ReplicatedPair,
    once_available,
    opened,
    url_of,
    write,
)
from tests.support.servers import PostgreSQL, free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("redis")

PASSWORD = "s3cret"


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


def test_servers_on_one_host_are_told_apart_by_their_ports(postgresql):
    closed = free_port()
    with PostgreSQL(primary=postgresql) as standby:
        url = f"postgresql://headrace@127.0.0.1:{standby.port},127.0.0.1:{closed}/postgres"
        with opened(url) as database, pytest.raises(DatabaseUnavailable) as outage:
            database.ping()
    assert database.name.endswith(f"?host=127.0.0.1,127.0.0.1&port={standby.port},{closed}")
    assert f"127.0.0.1 port {standby.port}: the server is read-only" in str(outage.value)


@pytest.mark.parametrize("hosts", ["h1,", "h1:x,h2", "h1:1:2,h2", "h1,h2/db?port=1"])
def test_a_malformed_list_of_hosts_is_refused(hosts):
    with pytest.raises(ConfigurationError, match="--database-url") as refusal:
        Database(f"postgresql://user:{PASSWORD}@{hosts}")
    assert PASSWORD not in str(refusal.value)
