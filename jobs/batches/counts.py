"""Keeps a batch's counters up to date as its lines end, so that a poll never has to count them."""

from collections import Counter, defaultdict
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.tables.batches import batches, sub_batches
from jobs.model.batch_summary import BatchSummary
from jobs.model.job import Json
from jobs.model.usage import Usage

COUNTERS = (
    "completed",
    "failed",
    "output_bytes",
    "error_bytes",
    "lines_summarised",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "reasoning_tokens",
)
ADD_TO_BATCH = (
    batches.update()
    .where(batches.c.id == sa.bindparam("batch_id"))
    .values({name: batches.c[name] + sa.bindparam(f"more_{name}") for name in COUNTERS})
    .returning(batches.c.completed + batches.c.failed, *batches.c["total", "priority"])
    .returning(*batches.c["summary", "answered_by"])
)
UPDATE_BATCH = batches.update().where(batches.c.id == sa.bindparam("batch_id"))
ADD_TO_SUB_BATCH = (
    sub_batches.update()
    .where(sub_batches.c.batch_id == sa.bindparam("batch"))
    .where(sub_batches.c.model == sa.bindparam("name"))
    .values(lines=sub_batches.c.lines + sa.bindparam("more_lines"))
    .values(tokens=sub_batches.c.tokens + sa.bindparam("more_tokens"))
)
ADD_AND_RESET_FAILURES = ADD_TO_SUB_BATCH.values(spill_failures=0)


def add_to_sub_batch(
    connection: sa.Connection,
    batch_id: str,
    model: str,
    lines: int,
    tokens: int,
    *,
    has_answered: bool = False,
) -> None:
    """Change the count of a batch's unfinished lines for one model. The batch must be locked."""
    more = {"batch": batch_id, "name": model, "more_lines": lines, "more_tokens": tokens}
    update = ADD_AND_RESET_FAILURES if has_answered else ADD_TO_SUB_BATCH
    if not connection.execute(update, more).rowcount and lines > 0:
        first = {"batch_id": batch_id, "model": model, "lines": lines, "tokens": tokens}
        connection.execute(sub_batches.insert(), first)


class EndedLine(NamedTuple):
    job_id: str
    custom_id: str
    model: str
    fingerprint: str | None
    estimated_tokens: int
    size: int  # This is the line's size in its output or error file, in bytes.
    usage: Usage
    error: Json | None  # Every line that did not succeed has an error.
    is_cut_off: bool


class LineCounts:
    """Adds up the lines of one batch that end in one transaction."""

    def __init__(self) -> None:
        # `apply` reads these two from the batch.
        self.includes_last_line, self.priority = False, 0
        self._job_ids: list[str] = []
        self._counts: Counter[str] = Counter()
        self._estimates: dict[str, list[int]] = defaultdict(list)
        # The keys are pairs of a model and a fingerprint, in the order of their first answers.
        self._answered_by: dict[tuple[str, str | None], None] = {}
        self._failed_or_cut_off: list[EndedLine] = []

    def add(self, line: EndedLine) -> None:
        self._job_ids.append(line.job_id)
        self._estimates[line.model].append(line.estimated_tokens)
        counts, usage, succeeded = self._counts, line.usage, line.error is None
        if succeeded:
            self._answered_by[line.model, line.fingerprint] = None
        if line.is_cut_off or not succeeded:
            self._failed_or_cut_off.append(line)
        counts["lines_summarised"] += 1
        counts["completed" if succeeded else "failed"] += 1
        counts["output_bytes" if succeeded else "error_bytes"] += line.size
        counts["input_tokens"] += usage.prompt
        counts["cached_tokens"] += usage.cached
        counts["output_tokens"] += usage.answer
        counts["reasoning_tokens"] += usage.reasoning

    def apply(self, connection: sa.Connection, batch_id: str) -> dict[str, int]:
        """Update the batch's counters. Return each job's position among the batch's ended lines."""
        more = {f"more_{name}": self._counts[name] for name in COUNTERS}
        row = connection.execute(ADD_TO_BATCH, {"batch_id": batch_id, **more}).one()
        ended, total, self.priority, summary, answered_by = row
        if self._failed_or_cut_off:
            summary = self._added_to(BatchSummary.read(summary)).as_json()
            connection.execute(UPDATE_BATCH, {"batch_id": batch_id, "summary": summary})
        if new := [[m, fp] for m, fp in self._answered_by if fp and [m, fp] not in answered_by]:
            answered_by += new
            connection.execute(UPDATE_BATCH, {"batch_id": batch_id, "answered_by": answered_by})
        answering = {model for model, _ in self._answered_by}
        for model, estimates in self._estimates.items():
            change, has_answered = (-len(estimates), -sum(estimates)), model in answering
            add_to_sub_batch(connection, batch_id, model, *change, has_answered=has_answered)
        self.includes_last_line = ended == total
        first = ended - len(self._job_ids) + 1
        return {job_id: number for number, job_id in enumerate(self._job_ids, first)}

    def _added_to(self, summary: BatchSummary) -> BatchSummary:
        for line in self._failed_or_cut_off:
            if line.error is None:
                summary.cut_off.add(line.job_id, line.custom_id)
            else:
                summary.add_failure(line.job_id, line.custom_id, line.error)
        return summary


def erase_examples(connection: sa.Connection, batch_id: str, is_errors: bool) -> None:
    """Erase what the summary quotes from the batch's output or error file, and keep its counts."""
    query = sa.select(batches.c.summary).filter_by(id=batch_id).with_for_update()
    if stored := connection.scalar(query):
        summary = BatchSummary.read(stored)
        for tally in summary.failures.values() if is_errors else [summary.cut_off]:
            tally.example = None
        connection.execute(UPDATE_BATCH, {"batch_id": batch_id, "summary": summary.as_json()})
