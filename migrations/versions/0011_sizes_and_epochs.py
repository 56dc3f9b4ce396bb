"""Large bodies and their sizes, the epochs of jobs in flight, and PostgreSQL's autovacuum."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

DISPATCHED = "status = 'queued' AND dispatched_at IS NOT NULL"
RUNNING = "status = 'in_progress'"
# By default, PostgreSQL waits until a fifth of a table is dead. In a queue that keeps its history,
# that is millions of rows, whose entries all lie in the few small indexes of unfinished work. Each
# of these tables is vacuumed once it has this many dead rows, plus a hundredth of its size.
VACUUM_THRESHOLDS = {
    **dict.fromkeys(("jobs", "deltas", "webhook_deliveries"), 10_000),
    **dict.fromkeys(("batches", "feeds", "files", "file_chunks", "large_bodies", "journal"), 50),
}


def upgrade() -> None:
    op.add_column("jobs", sa.Column("body_bytes", sa.Integer))
    op.add_column("files", sa.Column("expanded_size", sa.BigInteger))
    op.add_column("jobs", sa.Column("epoch", sa.BigInteger))
    op.create_table(
        "large_bodies",
        sa.Column("job_id", Id, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "epochs",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("oldest", sa.BigInteger, nullable=False),
    )
    op.execute("INSERT INTO epochs (id, oldest) VALUES (1, 0)")
    for index, state, columns in (
        ("jobs_dispatched", DISPATCHED, "epoch"),
        ("jobs_running", RUNNING, "epoch, worker_id"),
    ):
        op.execute(f"UPDATE jobs SET epoch = 1 WHERE {state}")
        op.execute(f"DROP INDEX {index}")
        op.execute(f"CREATE INDEX {index} ON jobs ({columns}) WHERE {state} AND epoch IS NOT NULL")
    if op.get_bind().dialect.name == "postgresql":
        for table, threshold in VACUUM_THRESHOLDS.items():
            op.execute(f"""
                ALTER TABLE {table} SET (
                    autovacuum_vacuum_threshold = {threshold},
                    autovacuum_vacuum_scale_factor = 0.01,
                    vacuum_index_cleanup = on)
            """)
