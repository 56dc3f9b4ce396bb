"""Applies the database's Alembic migrations, and checks that a database is up to date."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from jobs.db.database import Database
from jobs.model.errors import ConfigurationError

ADVISORY_LOCK = int.from_bytes(b"headrace")
# A statement of a migration may have to index a large table, or wait for a backup to end.
MIGRATION_SECONDS = 6 * 3600


def upgrade(database: Database, revision: str = "head") -> None:
    """Migrate the database in one transaction. A lock makes concurrent callers run one by one."""
    if _is_at(database, revision):
        return
    with database.write(MIGRATION_SECONDS) as connection:
        if connection.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(ADVISORY_LOCK)))
        _checked_revision(connection)
        config = _config()
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


def is_empty(database: Database) -> bool:
    with database.read() as connection:
        return _checked_revision(connection) is None


def require_current(database: Database) -> None:
    if not _is_at(database, "head"):
        raise ConfigurationError(
            f"The database at {database.name} is not up to date; run `headrace migrate`"
        )


def _is_at(database: Database, revision: str) -> bool:
    with database.read() as connection:
        return _checked_revision(connection) == _scripts().get_revision(revision).revision


def _checked_revision(connection: sa.Connection) -> str | None:
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision and revision not in {script.revision for script in _scripts().walk_revisions()}:
        raise ConfigurationError(
            f"The database is at revision {revision}, which is newer than this Headrace; "
            "upgrade Headrace"
        )
    return revision


def _scripts() -> ScriptDirectory:
    return ScriptDirectory(Path(__file__).parent)


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config
