import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

import migrations
from jobs.database import Database
from jobs.errors import ConfigurationError
from jobs.tables import metadata


def test_the_revisions_build_what_the_tables_describe(database):
    migrations.upgrade(database)  # a second time, to no effect
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_an_empty_database_is_not_current(database_url):
    with pytest.raises(ConfigurationError, match="run `headrace migrate`"):
        migrations.require_current(Database(database_url))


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
