"""Counts a batch's lines as they end, and finishes the batch with the last."""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from jobs.batches.batch import AFTER_THE_LAST_LINE
from jobs.batches.output import render
from jobs.batches.tables import batches, feeds
from jobs.database import now
from jobs.files.tables import FILE, files
from jobs.ids import new_id
from jobs.states import Status
from jobs.usage import Usage
from jobs.webhooks.outbox import Event

COUNTERS = (
    *("completed", "failed", "output_bytes", "error_bytes"),
    *("input_tokens", "cached_tokens", "output_tokens"),
)
_ENDED = batches.c.completed + batches.c.failed
_ADD = (
    batches.update()
    .where(batches.c.id == sa.bindparam("batch_id"))
    .values({name: batches.c[name] + sa.bindparam(f"more_{name}") for name in COUNTERS})
    .returning(_ENDED, batches.c.total)
)


class Tally:
    """Lines of one batch that end in one transaction."""

    def __init__(self) -> None:
        self.was_last = False
        self._job_ids: list[str] = []
        self._counts: Counter[str] = Counter()

    def add(
        self,
        job_id: str,
        custom_id: str,
        status: Status,
        result: str | None,
        error: str | None,
        usage: Usage | None = None,
    ) -> None:
        self._job_ids.append(job_id)
        counts, succeeded = self._counts, status == Status.COMPLETED
        counts["completed" if succeeded else "failed"] += 1
        size = len(render(job_id, custom_id, status, result, error))
        counts["output_bytes" if succeeded else "error_bytes"] += size
        if usage:
            counts["input_tokens"] += usage.prompt
            counts["cached_tokens"] += usage.cached
            counts["output_tokens"] += usage.answer

    def commit_to(self, connection: sa.Connection, batch_id: str) -> dict[str, int]:
        """Returns each line's place in the order of completion."""
        more = {f"more_{name}": self._counts[name] for name in COUNTERS}
        ended, total = connection.execute(_ADD, {"batch_id": batch_id, **more}).one()
        self.was_last = ended == total
        first = ended - len(self._job_ids) + 1
        return {job_id: number for number, job_id in enumerate(self._job_ids, first)}


def finish_if_done(connection: sa.Connection, batch_id: str) -> Event | None:
    done = sa.select(batches).where(
        batches.c.id == batch_id,
        batches.c.validated_at.is_not(None),
        batches.c.finished_at.is_(None),
        batches.c.total == _ENDED,
    )
    if (batch := connection.execute(done.with_for_update()).first()) is None:
        return None
    status = AFTER_THE_LAST_LINE[batch.status]
    update = batches.update().where(batches.c.id == batch_id)
    connection.execute(
        update.values(
            status=status,
            finished_at=now(),
            due_at=None,
            output_file_id=_add_file(connection, batch, "output", batch.output_bytes),
            error_file_id=_add_file(connection, batch, "error", batch.error_bytes),
        )
    )
    connection.execute(feeds.delete().where(feeds.c.batch_id == batch_id))
    return Event(batch.tenant, f"batch.{status}", batch_id, batch.webhook_url)


def _add_file(
    connection: sa.Connection, batch: sa.Row[*tuple[Any, ...]], name: str, size: int
) -> str | None:
    if not size:
        return None
    insert = files.insert().values(
        id=(file_id := new_id(FILE.prefix)),
        tenant=batch.tenant,
        created_at=now(),
        expires_at=now() + batch.output_seconds if batch.output_seconds else None,
        filename=f"{batch.id}_{name}.jsonl",
        size=size,
        batch_id=batch.id,
        is_errors=name == "error",
    )
    connection.execute(insert)
    return file_id
