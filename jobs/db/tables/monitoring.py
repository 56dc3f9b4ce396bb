"""The tables for operating: a journal of metric updates, a snapshot, and the disk's ballast."""

import sqlalchemy as sa

from jobs.db.columns import JsonText, metadata

journal = sa.Table(
    "journal",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("ended", JsonText, nullable=False),
    sa.Column("totals", JsonText, nullable=False),
)

# This table has exactly one row, which the monitor updates.
snapshot = sa.Table(
    "survey",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("totals", JsonText, nullable=False),
    # `findings` holds the monitor's latest report on the queues and models (a `Snapshot`).
    sa.Column("findings", JsonText, nullable=False),
    # Each model's autoscaler state is stored, so that another monitor can take over.
    sa.Column("scalers", JsonText, nullable=False),
)

# This table holds no rows. On PostgreSQL, its empty pages are the room that is kept in reserve.
ballast = sa.Table("ballast", metadata, sa.Column("filler", sa.CHAR(400), nullable=False))
