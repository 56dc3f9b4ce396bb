"""What orders the backlog: estimates, places and prefixes; tenants' terms; workers' rates."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
OPEN = "status IN ('queued', 'in_progress')"
WAITING = "status = 'queued' AND dispatched_at IS NULL"
WAITING_SINGLE = f"{WAITING} AND batch_id IS NULL"
LANE = "model, priority, tenant"


def _filled(name: str, kind: Any, default: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def upgrade() -> None:
    added = {
        "jobs": [
            _filled("tokens", sa.Integer, "256"),
            _filled("prefix", Id, ""),
            sa.Column("place", sa.Double),
            sa.Column("tier", sa.SmallInteger),
            sa.Column("fallback_at", sa.Double),
            sa.Column("fallback", sa.Text),
            sa.Column("digest", Id),
            sa.Column("revision", sa.Text),
            sa.Column("twin_id", Id),
        ],
        "batches": [
            _filled("place", sa.Double, "0"),
            _filled("paused", sa.Boolean, sa.false()),
            _filled("cache", sa.Boolean, sa.false()),
        ],
        "workers": [
            _filled("revision", sa.Text, ""),
            _filled("rate", sa.Double, "0"),
            sa.Column("recent_rates", sa.Text),
        ],
        "tenants": [
            _filled("weight", sa.Double, "1"),
            sa.Column("max_running", sa.Integer),
            _filled("reserved_slots", sa.Integer, "0"),
            sa.Column("requests_per_minute", sa.Double),
            _filled("max_priority", sa.SmallInteger, "0"),
            _filled("paid_until", sa.Double, "0"),
        ],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
    _carry_work_over()
    op.execute("DROP INDEX jobs_queued")
    for index in (
        f"jobs_waiting ON jobs ({LANE}, place, id, tokens) WHERE {WAITING_SINGLE}",
        f"jobs_by_prefix ON jobs ({LANE}, prefix, place) WHERE {WAITING_SINGLE} AND prefix != ''",
        f"jobs_by_deadline ON jobs ({LANE}, expires_at, id, tokens)"
        f" WHERE {WAITING_SINGLE} AND expires_at IS NOT NULL",
        "lines_waiting ON jobs (batch_id, model, prefix, id)"
        f" WHERE {WAITING} AND batch_id IS NOT NULL AND twin_id IS NULL",
        "lines_parked ON jobs (twin_id) WHERE status = 'queued' AND twin_id IS NOT NULL",
        "jobs_falling_back ON jobs (fallback_at)"
        " WHERE status = 'queued' AND fallback_at IS NOT NULL",
        "jobs_by_digest ON jobs (digest, revision)"
        " WHERE digest IS NOT NULL AND message_id IS NOT NULL",
    ):
        op.execute(f"CREATE INDEX {index}")


def _carry_work_over() -> None:
    op.execute("UPDATE batches SET place = created_at")
    op.execute(f"""
        UPDATE jobs SET
            tier = CASE WHEN priority = 0 THEN 0 ELSE priority + 1 END,
            place = CASE WHEN batch_id IS NULL THEN created_at END,
            priority = CASE WHEN batch_id IS NULL THEN priority END
        WHERE {OPEN} AND priority IS NOT NULL
    """)
    op.drop_table("feeds")
    op.create_table(
        "feeds",
        sa.Column("batch_id", Id, primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("lines", sa.BigInteger, nullable=False),
        sa.Column("tokens", sa.BigInteger, nullable=False),
    )
    op.execute("""
        INSERT INTO feeds SELECT batch_id, model, count(*), sum(tokens) FROM jobs
        WHERE model != '' AND batch_id IN (SELECT id FROM batches WHERE finished_at IS NULL)
        GROUP BY batch_id, model
    """)
