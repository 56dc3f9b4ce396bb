"""Migrations, on SQLite and PostgreSQL, of empty databases and of databases that hold work."""

import json

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

import migrations
from jobs.batches.store import BatchStore
from jobs.batches.sub_batches import runnable_sub_batches
from jobs.db.columns import metadata
from jobs.db.database import Database
from jobs.db.tables.batches import batches
from jobs.model.batch import line_id
from jobs.model.errors import ConfigurationError
from jobs.model.ids import new_id
from jobs.model.job import Tier
from jobs.policies.wait_estimator import Load
from tests.support.api_client import chat
from tests.support.queue import ManualQueue

pytestmark = pytest.mark.stacks("embedded", "redis")


def test_the_revisions_build_what_the_tables_describe(database):
    migrations.upgrade(database)  # Upgrading a current database must change nothing.
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_an_empty_database_is_not_current(empty_database_url):
    with pytest.raises(ConfigurationError, match="run `headrace migrate`"):
        migrations.require_current(Database(empty_database_url))


def test_a_newer_database_is_refused_by_name(database):
    with database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    for action in (migrations.upgrade, migrations.require_current):
        with pytest.raises(ConfigurationError, match="revision 9999"):
            action(database)


def test_a_transaction_that_fails_leaves_nothing(database):
    def fail_half_way():
        with database.write() as connection:
            connection.execute(sa.text("CREATE TABLE half (x integer)"))
            raise KeyError

    with pytest.raises(KeyError):
        fail_half_way()
    with database.read() as connection:
        assert not sa.inspect(connection).has_table("half")


@pytest.mark.long
def test_processes_that_start_at_once_migrate_once(headrace, empty_database_url):
    commands = [headrace("migrate", "--database-url", empty_database_url) for _ in range(4)]
    assert [command.wait() for command in commands] == [0] * 4
    migrations.require_current(Database(empty_database_url))


def test_a_job_of_an_earlier_revision_runs(empty_database_url):
    database, job_id = Database(empty_database_url), new_id("job_")
    migrations.upgrade(database, "0001")
    with database.write() as connection:
        connection.exec_driver_sql(f"""
            INSERT INTO jobs (
                id, tenant, created_at, endpoint, model, priority, status, attempts, metadata, body)
            VALUES ('{job_id}', 't', 1, '/v1/completions', 'tiny', 1, 'queued', 0, '{{}}', '[7]')
        """)
    migrations.upgrade(database)
    (claim,) = ManualQueue(database, "memory://").add_worker().claim([job_id])
    assert (claim.body, claim.crashes, claim.checkpoint) == ([7], 0, None)


def test_an_upgrade_subtracts_ended_lines_from_a_sub_batchs_unfinished_load(empty_database_url):
    database, batch_id = Database(empty_database_url), new_id("batch_")
    migrations.upgrade(database, "0005")
    with database.write() as connection:
        batch = {"id": batch_id, "tenant": "t", "created_at": 1, "endpoint": "e", "priority": 2}
        more = {"input_file_id": "f", "status": "in_progress", "completion_window": "none"}
        connection.execute(batches.insert().values(**batch, **more, errors=[]))
        connection.exec_driver_sql(f"INSERT INTO feeds VALUES ('{batch_id}', 'tiny', 3, 60)")
        for number, status in enumerate(("completed", "in_progress", "queued"), 1):
            connection.exec_driver_sql(f"""
                INSERT INTO jobs (
                    id, batch_id, status, tokens,
                    tenant, created_at, endpoint, model, attempts, metadata, body)
                VALUES ('{line_id(batch_id, number)}', '{batch_id}', '{status}', {10 * number},
                    't', 1, 'e', 'tiny', 0, '{{}}', '{{}}')
            """)
    migrations.upgrade(database)
    with database.read() as connection:
        assert [sub_batch.unfinished for sub_batch in runnable_sub_batches(connection)] == [
            Load(2, 50)
        ]


def test_a_batch_that_was_half_run_at_an_earlier_revision_finishes(empty_database_url):
    database, batch_id = Database(empty_database_url), new_id("batch_")
    migrations.upgrade(database, "0004")
    counters = "bytes_read, lines_read, lines_swept, completed, failed, output_bytes, error_bytes"
    with database.write() as connection:
        connection.exec_driver_sql(f"""
            INSERT INTO batches (
                id, tenant, created_at, validated_at, endpoint, input_file_id, priority, status,
                completion_window, errors, total, input_tokens, cached_tokens, output_tokens,
                {counters})
            VALUES ('{batch_id}', 't', 1, 2, 'e', 'f', 2, 'in_progress', 'none', '[]',
                3{", 0" * 10})
        """)
        # Line 1 is not yet dispatched, line 2 was on the broker, and line 3's worker is gone.
        states = ("NULL, NULL, 'queued'", "2, 3, 'queued'", "2, NULL, 'in_progress'")
        for number, state in enumerate(states, 1):
            job_id = line_id(batch_id, number)
            connection.exec_driver_sql(f"""
                INSERT INTO jobs (
                    id, message_id, worker_id, batch_id, custom_id, priority, dispatched_at, status,
                    tenant, created_at, endpoint, model, attempts, metadata, body)
                VALUES ('{job_id}', '{job_id}', 'gone', '{batch_id}', '{number}', {state},
                    't', 1, 'e', 'tiny', 0, '{{}}', '{json.dumps(chat())}')
            """)
    migrations.upgrade(database)
    queue = ManualQueue(database, "memory://")
    worker = queue.add_worker()
    for _ in range(2):
        queue.dispatcher.repair()
    assert len(queue.drain(worker, Tier.LOW)) == 3
    assert BatchStore(database, queue.signals).get("t", batch_id).status == "completed"
