"""Tests of the care of PostgreSQL's disk: the ballast, the tests for room, and autovacuum."""

import contextlib
import types

import psycopg
import pytest

from jobs.db import postgresql_space
from jobs.db.bulk import bulk_insert
from jobs.db.database import Database
from jobs.db.space import BALLAST_BYTES
from jobs.db.tables.fleet import leases
from jobs.model.errors import DiskFull
from tests.support import disk_fixtures
from tests.support.clock import ManualClock
from tests.support.postgresql import PgBouncer, url_of
from tests.support.small_disk import MB
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("redis")

disk, database_url = disk_fixtures.disk, disk_fixtures.database_url

INSERT_SMALL_JOBS = """
    INSERT INTO jobs (id, tenant, created_at, endpoint, model, status, attempts, metadata, body,
        finished_at, priority)
    SELECT 'job_' || number, 'default', number, '/v1/chat/completions', 'tiny', 'completed', 1,
        '{}', '"' || repeat('x', 1500) || '"', 1, 1
    FROM generate_series(1, 26000) AS number"""


@pytest.fixture
def sql(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield connection.execute


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    (clock := ManualClock()).stop()
    monkeypatch.setattr(postgresql_space, "time", types.SimpleNamespace(monotonic=clock))
    return clock


def has_room_after_care(database):
    list(database.space.maintain())
    return database.space.has_room()


def ballast_bytes(sql):
    return sql(postgresql_space.BALLAST_SIZE).fetchone()[0]


def run_out_of_room(database, disk):
    disk.fill()
    with pytest.raises(DiskFull), database.write() as connection:
        connection.exec_driver_sql(INSERT_SMALL_JOBS.replace("job_", "more_"))


@contextlib.contextmanager
def dump(url):
    """Hold the lock that `pg_dump` holds on each table."""
    with psycopg.connect(url) as connection:
        connection.execute("LOCK ballast IN ACCESS SHARE MODE")
        yield


@pytest.mark.long
@pytest.mark.parametrize("disk", [100 * MB], indirect=True)
@pytest.mark.parametrize("erased", ["created_at < 20000", "mod(created_at::int, 4) > 0"])
def test_the_room_of_small_jobs_is_reused(database, disk, sql, clock, erased):
    sql(INSERT_SMALL_JOBS)
    assert has_room_after_care(database)
    run_out_of_room(database, disk)
    assert not has_room_after_care(database)
    sql(f"DELETE FROM jobs WHERE {erased}")
    clock.seconds_per_reading = 10
    eventually(lambda: has_room_after_care(database), seconds=20)


def insert_jobs(connection):
    connection.exec_driver_sql(INSERT_SMALL_JOBS)


def copy_leases(connection):
    rows = [(f"lease {number}", "x" * 1500, 0) for number in range(1000)]
    bulk_insert(connection, leases, ["name", "holder", "expires_at"], rows)


@pytest.mark.parametrize("write", [insert_jobs, copy_leases])
def test_the_ballast_is_emptied_while_new_connections_are_refused(
    database, database_url, disk, sql, write
):
    assert has_room_after_care(database)
    # A vacuum of the catalog removes this cache, and the next connection has to write it again.
    for cache in disk.path.rglob("pg_internal.init"):
        cache.unlink()
    disk.fill()
    with pytest.raises(psycopg.OperationalError, match="init file"):
        psycopg.connect(database_url)
    with pytest.raises(DiskFull), database.write() as connection:
        write(connection)
    assert ballast_bytes(sql) == 0
    psycopg.connect(database_url).close()


def test_the_ballast_is_made_under_a_publication_of_all_tables(database, sql):
    sql("CREATE PUBLICATION everything FOR ALL TABLES")
    assert has_room_after_care(database)
    assert ballast_bytes(sql) == BALLAST_BYTES


def test_a_refused_query_is_logged_and_the_care_goes_on(database, sql, in_background, caplog):
    sql("ALTER TABLE ballast RENAME TO elsewhere")
    in_background(database.space.run)
    eventually(lambda: "refused a query" in caplog.text, seconds=20)
    database.space.on_full()
    sql("ALTER TABLE elsewhere RENAME TO ballast")
    eventually(lambda: ballast_bytes(sql) == BALLAST_BYTES, seconds=20)


def test_work_resumes_during_a_dump_once_there_is_room(database, database_url, disk, sql, clock):
    assert has_room_after_care(database)
    with dump(database_url):
        run_out_of_room(database, disk)
        disk.release()
        disk.fill(leave=8 * MB)
        database.space.on_full()
        assert not has_room_after_care(database)
        assert disk.free > 7 * MB
        disk.release()
        clock.advance(1)
        assert has_room_after_care(database)
    assert ballast_bytes(sql) == BALLAST_BYTES


def test_a_dump_only_puts_off_making_the_ballast(database, database_url, sql):
    with dump(database_url):
        database.space.on_full()
        for _ in range(2):
            assert has_room_after_care(database)
    assert has_room_after_care(database)
    assert ballast_bytes(sql) == BALLAST_BYTES


@pytest.mark.long
def test_the_pause_between_tests_for_room_grows_and_then_starts_afresh(database, disk, clock):
    assert has_room_after_care(database)
    for pauses in ([1, 2, 4, 8, 10, 10], [1]):
        run_out_of_room(database, disk)
        for pause in pauses:
            disk.fill(leave=MB)
            assert not has_room_after_care(database)
            disk.release()
            clock.advance(pause - 0.25)
            assert not has_room_after_care(database)
            clock.advance(0.5)
        assert has_room_after_care(database)


@pytest.mark.long
def test_the_ballast_works_behind_a_pooler(postgresql, database_url, disk, sql, clock):
    clock.seconds_per_reading = 10
    with PgBouncer(postgresql, pool_size=2) as pooler:
        url = url_of([pooler], database_url.rpartition("/")[2])
        with contextlib.closing(Database(url)) as database:
            assert has_room_after_care(database)
            run_out_of_room(database, disk)
            assert not has_room_after_care(database)
            assert ballast_bytes(sql) == 0
            disk.release()
            assert has_room_after_care(database)
            assert ballast_bytes(sql) == BALLAST_BYTES
            with dump(database_url):
                for _ in range(3):
                    database.space.on_full()
                    assert has_room_after_care(database)


def test_busy_tables_are_vacuumed_long_before_a_fifth_of_them_is_dead(sql):
    options = dict(sql("SELECT relname, reloptions FROM pg_class").fetchall())
    for threshold, tables in (
        (10_000, ["jobs", "deltas", "webhook_deliveries"]),
        (50, ["batches", "feeds", "files", "file_chunks", "large_bodies", "journal"]),
    ):
        for table in tables:
            assert set(options[table]) >= {
                f"autovacuum_vacuum_threshold={threshold}",
                "autovacuum_vacuum_scale_factor=0.01",
                "vacuum_index_cleanup=on",
            }
