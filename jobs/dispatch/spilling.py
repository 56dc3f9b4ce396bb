"""Moves a batch's lines to its fallback models, and back.

A line spills only when a fallback model's window has room for it, and it stays with that model only
while it is on the broker or running. All other lines wait for their own model. So each model takes
lines at its own pace, and a model that slows down or dies holds few of them.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import sqlalchemy as sa

from jobs.batches.line_moves import LINES, Line, move_lines, take_back
from jobs.batches.sub_batches import RUNNABLE, SubBatch, runnable_sub_batches
from jobs.db.bulk import in_list
from jobs.db.database import Database, now
from jobs.db.tables.batches import UNFINISHED_WITH_FALLBACK
from jobs.db.tables.jobs import (
    ALL_DISPATCHED,
    ALL_RUNNING,
    QUEUED,
    SINGLE,
    SPILLED,
    WAITING,
    WAITING_LINE,
    jobs,
)
from jobs.dispatch.dead_rows import ScanThrottle
from jobs.dispatch.round import Group, Overflow
from jobs.messaging.broker import Broker, Queue
from jobs.model.job import Priority
from jobs.queue.backlog_stats import BacklogStats
from jobs.queue.fleet import Fleet
from jobs.queue.forecast import spill_delays
from jobs.queue.pauses import paused_queues

# A line that has been on the broker this long may move to a model that has nothing else to do.
STALLED_SECONDS = 2
# A spilled line is overdue once it has run this many times as long as its own model would need.
OVERDUE_FACTOR = 2
# This limit applies instead while the own model's rate has not been measured.
UNMEASURED_OVERDUE_SECONDS = 60
RETURNED_AT_ONCE = 1000

UNDISPATCHED = LINES.where(WAITING, SPILLED).order_by(jobs.c.batch_id).limit(RETURNED_AT_ONCE)
STALLED = LINES.where(
    ALL_DISPATCHED, jobs.c.dispatched_at < now() - STALLED_SECONDS, ~SINGLE, ~jobs.c.was_taken_back
)
LONG_RUNNING = LINES.add_columns((now() - jobs.c.started_at).label("seconds")).where(
    ALL_RUNNING, SPILLED, jobs.c.started_at < now() - STALLED_SECONDS
)
ANY_WAITING = (
    sa.select(jobs.c.id)
    .where(WAITING_LINE)
    .filter_by(batch_id=sa.bindparam("batch_id"), model=sa.bindparam("model"))
    .order_by(jobs.c.prefix)
    .limit(1)
)
LOCK_LINES = LINES.where(QUEUED, ~jobs.c.was_taken_back, in_list(jobs.c.id, "ids")).with_for_update(
    skip_locked=True
)
RUNNABLE_WITH_FALLBACK = RUNNABLE.where(UNFINISHED_WITH_FALLBACK)

# This maps a batch's id and a model to the ids of the lines that should move to that model.
Moves = dict[tuple[str, str], list[str]]


class Spilling:
    def __init__(
        self, database: Database, broker: Broker, stats: BacklogStats, throttle: ScanThrottle
    ) -> None:
        self._throttle = throttle
        self._database = database
        self._broker = broker
        self._stats = stats

    def overflows(
        self,
        sources: Iterable[SubBatch],
        served: Container[str],
        paused: Container[tuple[str, Priority]],
    ) -> Iterator[Overflow]:
        """Pair each sub-batch with each fallback model that may take its lines now."""
        for source in sources:
            if source.fallback:
                own = self._stats.estimator(source.lane.model, may_be_old=True)
                priority = source.lane.priority
                usable = [
                    m for m in source.fallback.models if m in served and (m, priority) not in paused
                ]
                for model, delay in spill_delays(source, usable, own).items():
                    if not delay:
                        yield Overflow(source, model)

    def spill(self, model: str, groups: list[Group]) -> list[Group]:
        """Move the selected lines of other models to `model`. Drop those that cannot be moved."""
        moves: Moves = defaultdict(list)
        for group in groups:
            for job in group:
                if job.batch_id and job.model != model:
                    moves[job.batch_id, model].append(job.id)
        if not moves:
            return groups
        moved = self._apply(moves)
        return [[job for job in group if job.model == model or job.id in moved] for group in groups]

    def rebalance(self) -> bool:
        """Take lines away from models that are too slow for them. Say whether any line moved."""
        with self._database.read() as connection:
            undispatched = self._throttle.rows(connection, UNDISPATCHED)
            sources = runnable_sub_batches(connection, RUNNABLE_WITH_FALLBACK)
        # These spilled lines have been requeued, recalled or held back as duplicates.
        returns: Moves = defaultdict(list)
        for line in undispatched:
            returns[line.batch_id, line.own_model].append(line.id)
        moved = self._apply(returns)
        if not sources:
            return bool(moved)
        moved |= self._apply(self._moves_to_idle_models(sources))
        if overdue := self._overdue_lines(sources):
            with self._database.write() as connection:
                take_back(connection, overdue, has_failed=False)
        return bool(moved or overdue)

    def _moves_to_idle_models(self, sources: Sequence[SubBatch]) -> Moves:
        """Find idle models for stalled lines, so that no batch waits for a slow model."""
        with self._database.read() as connection:
            stalled, paused = connection.execute(STALLED).all(), paused_queues(connection)
        moves: Moves = defaultdict(list)
        if not stalled:
            return moves
        free_slots = self._free_slots()
        allowed = [Overflow(source, source.lane.model) for source in sources]
        allowed += self.overflows(sources, free_slots.keys(), paused)
        idle_models = self._idle_models(allowed, free_slots, paused)
        for line in stalled:
            idle = idle_models[line.batch_id, line.own_model or line.model]
            if model := next((m for m in idle if m != line.model and free_slots[m]), None):
                moves[line.batch_id, model].append(line.id)
                free_slots[model] -= 1
        return moves

    def _overdue_lines(self, sources: Sequence[SubBatch]) -> list[str]:
        """Find the running spilled lines that their idle own model would have answered by now."""
        with self._database.read() as connection:
            running, paused = connection.execute(LONG_RUNNING).all(), paused_queues(connection)
        by_source = defaultdict(list)
        for line in filter(self._is_overdue, running):
            by_source[line.batch_id, line.own_model].append(line.id)
        if not by_source:
            return []
        free_slots, overdue = self._free_slots(), list[str]()
        own = (Overflow(source, source.lane.model) for source in sources)
        for batch_id, model in self._idle_models(own, free_slots, paused).keys() & by_source.keys():
            # While other lines wait, even a slow fallback model brings the batch's end closer.
            with self._database.read() as connection:
                if connection.scalar(ANY_WAITING, {"batch_id": batch_id, "model": model}):
                    continue
            overdue += (job_ids := by_source[batch_id, model][: free_slots[model]])
            free_slots[model] -= len(job_ids)
        return overdue

    def _is_overdue(self, line: Line) -> bool:
        own = self._stats.estimator(line.own_model, may_be_old=True)
        if not own.rate:
            return bool(line.seconds > UNMEASURED_OVERDUE_SECONDS)
        # The rate was measured over all the slots, and a line gets only one of them.
        return bool(line.seconds > OVERDUE_FACTOR * line.tokens * own.slots / own.rate)

    def _free_slots(self) -> Counter[str]:
        free_slots: Counter[str] = Counter()
        for worker in Fleet(self._database).workers():
            if worker.slots:
                free_slots[worker.model] += max(0, worker.slots - worker.running)
        return free_slots

    def _idle_models(
        self,
        allowed: Iterable[Overflow],
        free_slots: Mapping[str, int],
        paused: Container[tuple[str, Priority]],
    ) -> dict[tuple[str, str], list[str]]:
        """Return the models that could start a line at once, by the line's batch and own model."""
        idle: dict[tuple[str, str], list[str]] = defaultdict(list)
        depths: dict[Queue, int] = {}
        for source, model in allowed:
            priority = source.lane.priority
            if free_slots.get(model) and (model, priority) not in paused:
                # A worker with free slots may still be unable to start a job, for lack of KV cache
                # pages. Messages then stay on the broker, so its queue has to be empty too.
                if (queue := Queue(model, priority.tier)) not in depths:
                    depths[queue] = self._broker.depth(queue)
                if not depths[queue]:
                    idle[source.batch_id, source.lane.model].append(model)
        return idle

    def _apply(self, moves: Moves) -> set[str]:
        return {
            job_id for (_, model), job_ids in moves.items() for job_id in self._move(model, job_ids)
        }

    def _move(self, target: str, job_ids: list[str]) -> list[str]:
        """Make the lines that are still queued wait for `target`, and return their ids."""
        with self._database.write() as connection:
            lines = connection.execute(LOCK_LINES, {"ids": job_ids}).all()
            move_lines(connection, lines, target)
        return [line.id for line in lines]
