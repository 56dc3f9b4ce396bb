"""A table whose pages keep room in reserve on PostgreSQL's disk."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    # The table has no index and is too narrow for TOAST, so emptying it needs no new page.
    op.create_table("ballast", sa.Column("filler", sa.CHAR(400), nullable=False))
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "ALTER TABLE ballast "
            "SET (fillfactor = 10, autovacuum_enabled = false, vacuum_truncate = false)"
        )
        # Under a publication of all tables, a table without a key refuses DELETE otherwise.
        op.execute("ALTER TABLE ballast REPLICA IDENTITY FULL")
