"""A query that the database refuses is an error, and is not retried like an outage."""

import pytest

from jobs.db.bulk import bulk_insert
from jobs.db.tables.fleet import leases
from jobs.model.errors import Outage, QueryFailed
from tests.support.postgresql import opened, write

pytestmark = pytest.mark.stacks("redis")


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
