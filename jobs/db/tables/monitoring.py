"""The tables of monitoring."""

import sqlalchemy as sa

from jobs.db.columns import JsonText, metadata

journal = sa.Table(
    "journal",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("ended", JsonText, nullable=False),
    sa.Column("totals", JsonText, nullable=False),
)

# It has one row.
snapshot = sa.Table(
    "survey",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("totals", JsonText, nullable=False),
    sa.Column("findings", JsonText, nullable=False),
    sa.Column("scalers", JsonText, nullable=False),  # so that another observer can take over
)
