"""The monitor adds up the metrics journal and stores a snapshot of the queues and models.

From the same journal, it keeps the usage, the history and the comparisons of routes' models. It
also guards canaries, and runs the autoscaler, whose worker counts are part of the snapshot.

A lease lets one monitor act at a time. If two ever overlap, the lock on the snapshot's row keeps
the totals right.
"""

import contextlib
import statistics
import threading
from collections import Counter
from dataclasses import asdict
from time import monotonic

import sqlalchemy as sa

from jobs.db.database import Database, Row, read_clock
from jobs.db.groups import GroupQuery, size_of
from jobs.db.leases import LeaderLease
from jobs.db.tables.monitoring import journal, snapshot
from jobs.metrics.journal import EndedJob
from jobs.metrics.series import COMPUTED, Totals
from jobs.model.errors import Outage, Unavailable
from jobs.model.job import Json, Priority
from jobs.monitoring.canaries import STRANDED_SECONDS, add_to_routes, guard_routes
from jobs.monitoring.demand import QueueDemand, count_demand
from jobs.monitoring.history import HistoryWriter
from jobs.monitoring.recent import Interval, RecentActivity, add_to_totals
from jobs.monitoring.snapshot import ModelSnapshot, QueueSnapshot, Snapshot
from jobs.monitoring.usage import add_usage
from jobs.policies.scaling import Autoscaler, ScalingConfig, ScalingInput
from jobs.policies.wait_reasons import WaitReasons
from jobs.queue.backlog_stats import MAX_DUTY_CYCLE
from jobs.queue.fleet import Fleet, LiveWorker
from jobs.queue.waits import read_wait_reasons

SNAPSHOT_SECONDS, MAX_SNAPSHOT_SECONDS = 2.0, 30.0
ENTRIES_AT_ONCE = 500

OLDEST_ENTRIES = sa.select(journal).order_by(journal.c.id)
LOCK_TOTALS = sa.select(snapshot.c.totals).with_for_update()


class Monitor:
    def __init__(self, database: Database, config: ScalingConfig, lease_seconds: float) -> None:
        self._database = database
        self._config = config
        self._lease = LeaderLease(database, "observer", lease_seconds)
        self._recent = RecentActivity()

    def run(self, stopping: threading.Event) -> None:
        outage, due_at = Outage("Monitoring"), 0.0
        while not stopping.is_set():
            with outage:
                if self._lease.hold() and (start := monotonic()) >= due_at:
                    self.take_snapshot()
                    period = (monotonic() - start) / MAX_DUTY_CYCLE
                    due_at = start + min(period, MAX_SNAPSHOT_SECONDS)
            stopping.wait(SNAPSHOT_SECONDS)
        with contextlib.suppress(Unavailable):
            self._lease.release()

    def take_snapshot(self) -> None:
        ended = Interval()
        totals = self._drain_journal(ended)
        fleet, targets = Fleet(self._database), self._config.targets
        with self._database.read() as connection:
            time = read_clock(connection)
            backlogs, waits = count_demand(connection, time, targets), read_wait_reasons(connection)
            stored = connection.execute(sa.select(snapshot.c.scalers)).scalar_one()
        self._recent.record(time, ended)

        # A worker whose upstream server is down counts as missing, like one that is still loading.
        workers = [worker for worker in fleet.workers() if not worker.unready_reason]
        latest, scalers = Snapshot(as_of=time), {}
        # A model that is retired, or no longer served, is shown for as long as it has work.
        names = {model.name for model in fleet.models() if model.retired_at is None}
        for model in sorted(names | {model for model, _ in backlogs}):
            model_workers = [worker for worker in workers if worker.model == model]
            queues = {
                priority: backlogs.get((model, priority), QueueDemand()) for priority in Priority
            }
            latest.data += (self._queue_snapshot(model, *queue) for queue in queues.items())
            active = {p: backlog for p, backlog in queues.items() if (model, p) not in waits.paused}
            state = ScalingInput(
                now=time,
                workers=len(model_workers),
                rate=_mean([worker.rate for worker in model_workers if worker.rate]),
                jobs=sum(backlog.waiting + backlog.running for backlog in active.values()),
                demands=[demand for backlog in active.values() for demand in backlog.demands],
                unfinished={p: backlog.single_tokens for p, backlog in queues.items()},
                finished={p: ended.single_tokens[model, p] for p in Priority},
                paused=queues.keys() - active.keys(),
            )
            scaler = Autoscaler(**stored.get(model, {}))
            latest.models.append(self._model_snapshot(model, model_workers, scaler, state, totals))
            scalers[model] = asdict(scaler)
        self._store(latest, scalers, waits, time)

    def _store(self, latest: Snapshot, scalers: Json, waits: WaitReasons, time: float) -> None:
        depths: Counter[str] = Counter()
        for queue in latest.data:
            depths[queue.model] += queue.depth
        with self._database.write() as connection:
            connection.execute(
                snapshot.update(), {"findings": latest.model_dump(), "scalers": scalers}
            )
            history = HistoryWriter(self._database, connection)
            history.add_depths(time, depths)
            history.store()
            guard_routes(connection, _stranded_models(latest, waits))

    def _drain_journal(self, ended: Interval) -> Totals:
        while True:
            totals, may_have_more = self._add_up_oldest_entries(ended)
            if not may_have_more:
                return totals

    def _add_up_oldest_entries(self, ended: Interval) -> tuple[Totals, bool]:
        """Move the oldest journal entries into the totals, and add their jobs to `ended`.

        Return the totals, and whether more entries may remain.
        """
        with self._database.write() as connection:
            totals = Totals(connection.execute(LOCK_TOTALS).scalar_one())
            oldest = GroupQuery(OLDEST_ENTRIES, size_of(journal.c), ENTRIES_AT_ONCE)
            entries, is_full = oldest.read(connection)
            jobs_by_entry = [[EndedJob(*job) for job in entry.ended] for entry in entries]
            new = [job for jobs in jobs_by_entry for job in jobs]
            self._keep_records(connection, entries, jobs_by_entry)
            add_to_totals(totals, new, self._config.targets)
            totals.merge(row for entry in entries for row in entry.totals)
            if entries:
                connection.execute(journal.delete().where(journal.c.id.in_(e.id for e in entries)))
                connection.execute(snapshot.update(), {"totals": totals.rows()})
        for job in new:
            ended.add(job)
        return totals, is_full

    def _keep_records(
        self, connection: sa.Connection, entries: list[Row], jobs_by_entry: list[list[EndedJob]]
    ) -> None:
        # An entry from an earlier release has no time, and counts only towards the totals.
        timed = [pair for pair in zip(entries, jobs_by_entry, strict=True) if pair[0].at]
        history = HistoryWriter(self._database, connection)
        for entry, jobs in timed:
            history.add_entry(entry.at, jobs, Totals(entry.totals))
        history.store()
        add_usage(self._database, connection, entries)
        add_to_routes(connection, ((entry.at, job) for entry, jobs in timed for job in jobs))

    def _queue_snapshot(
        self, model: str, priority: Priority, backlog: QueueDemand
    ) -> QueueSnapshot:
        depth = max(0, round(backlog.waiting))
        return QueueSnapshot(
            model=model,
            priority=priority.label,
            depth=depth,
            tokens=depth and max(0, round(backlog.waiting_tokens)),
            running=backlog.running,
            oldest_seconds=depth and backlog.oldest_seconds,
            target_seconds=self._config.targets[priority],
            **self._recent.queue_stats((model, priority)),
        )

    def _model_snapshot(
        self,
        model: str,
        workers: list[LiveWorker],
        scaler: Autoscaler,
        state: ScalingInput,
        totals: Totals,
    ) -> ModelSnapshot:
        desired, computed = scaler.decide(state, self._config), totals.of(COMPUTED, model)
        return ModelSnapshot(
            model=model,
            workers=len(workers),
            desired_workers=desired,
            kv_use=_mean([worker.kv_use for worker in workers]),
            tokens_per_second=self._recent.tokens_per_second(model, state.now, computed),
            worker_rate=scaler.rate,
        )


def _stranded_models(latest: Snapshot, waits: WaitReasons) -> set[str]:
    overdue = {queue.model for queue in latest.data if queue.oldest_seconds > STRANDED_SECONDS}
    return overdue - waits.served - waits.on_standby


def _mean(values: list[float]) -> float:
    return statistics.fmean(values) if values else 0
