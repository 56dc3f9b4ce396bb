"""What a job carries from one attempt to the next, API keys, and a count of a file's lines."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("crashes", sa.Integer, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("checkpoint", sa.Text))
    op.add_column("files", sa.Column("min_lines", sa.BigInteger))
    op.create_table(
        "api_keys",
        sa.Column("id", Id, primary_key=True),
        sa.Column("digest", Id, nullable=False, unique=True),
        sa.Column("hint", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("is_admin", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )
