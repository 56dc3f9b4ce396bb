"""What a background task does for a batch that is due."""

from collections.abc import Iterator

import sqlalchemy as sa

from jobs.batches.batch import Batch, BatchStatus
from jobs.batches.ingest import Ingestion
from jobs.batches.tables import BATCH, batches, lines_of
from jobs.bulk import delete_in_groups
from jobs.database import Database, now
from jobs.ending import Ending, ending_jobs
from jobs.limits import Limits
from jobs.signals import Signals
from jobs.states import Move
from jobs.tables import jobs

SWEEP_LINES = 1000
TOO_LATE = {"code": "batch_expired", "message": "The completion window ended before the request."}
SWEEPS = {
    BatchStatus.CANCELLING: Ending(Move.CANCEL),
    BatchStatus.FINALIZING: Ending(Move.CUT_OFF, error=TOO_LATE),
}


class Upkeep:
    def __init__(self, database: Database, signals: Signals, limits: Limits) -> None:
        self._database = database
        self._signals = signals
        self._limits = limits

    def steps(self, batch_id: str) -> Iterator[None]:
        """It may be dropped after any step, and taken up by another call."""
        this = batches.c.id == batch_id
        with self._database.read() as connection:
            row = connection.execute(sa.select(*BATCH.columns).where(this)).first()
        if row is None:
            return
        batch = BATCH.read(row)
        if batch.status == BatchStatus.FAILED:
            yield from delete_in_groups(self._database, jobs.c.id, lines_of(batch_id))
            self._update(batches.update().where(this).values(due_at=None))
        elif batch.validated_at is None:
            yield from Ingestion(self._database, self._signals, self._limits, batch).steps()
        elif batch.status in SWEEPS:
            yield from self._sweep(batch)
        else:
            is_late = (batches.c.status == BatchStatus.IN_PROGRESS) & (
                batches.c.expires_at <= now()
            )
            self._update(
                batches.update().where(this, is_late).values(status=BatchStatus.FINALIZING)
            )

    def _sweep(self, batch: Batch) -> Iterator[None]:
        """Ends the lines that are left. The last of them finishes the batch."""
        for after in range(batch.lines_swept, batch.lines_read, SWEEP_LINES):
            through = after + SWEEP_LINES
            with ending_jobs(self._database, self._signals) as transaction:
                transaction.end_all(lines_of(batch.id, after, through), SWEEPS[batch.status])
                progress = batches.update().where(batches.c.id == batch.id)
                transaction.connection.execute(progress.values(lines_swept=through))
            yield

    def _update(self, update: sa.Update) -> None:
        with self._database.write() as connection:
            connection.execute(update)
