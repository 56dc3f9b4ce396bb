"""Times each pass of the job dispatcher over 1,000 tenants, with 64 jobs finishing per pass."""

import contextlib
import statistics
import time

import migrations
from benchmarks.cluster import scratch_database
from benchmarks.scheduling.traced_service import load_backlog
from benchmarks.workload import WARM_UP, Body
from jobs.db.database import Database
from jobs.dispatch.dispatcher import Dispatcher
from jobs.messaging.broker import Broker, Queue
from jobs.messaging.signals import SignalBus
from jobs.model.attempt import Outcome
from jobs.model.ids import new_id
from jobs.model.job import Priority, Tier
from jobs.queue.claim import Claims
from jobs.queue.fleet import Fleet, Throughput, WorkerStatus

TENANTS, SLOTS, JOBS_PER_ROUND, ROUNDS = 1000, 256, 64, 300


def measure(server_url: str, broker_url: str) -> Body:
    figures = {}
    for size in (100_000, 1_000_000):
        with scratch_database(server_url) as url, contextlib.closing(Database(url)) as database:
            migrations.upgrade(database)
            seconds = _time_rounds(database, broker_url, size)
        for average in (statistics.median, statistics.fmean, max):
            figures[f"{average.__name__}_ms_at_{size}"] = round(average(seconds) * 1000, 1)
    return figures


def _time_rounds(database: Database, broker_url: str, size: int) -> list[float]:
    """Time each dispatcher pass over `size` queued jobs. One tenant in ten sets job deadlines."""
    model, worker_id = new_id("no-op-"), new_id("worker_")
    bodies = [WARM_UP | {"model": model}] * (size // TENANTS)
    for number in range(TENANTS):
        expires_in = None if number % 10 else 86_400
        load_backlog(database, f"tenant-{number}", Priority.NORMAL, bodies, expires_in)
    with database.read() as connection:
        # Autovacuum would have run by now if the jobs had arrived gradually.
        connection.exec_driver_sql("VACUUM ANALYZE")
    broker, signals, queue = Broker(broker_url), SignalBus("memory://"), Queue(model, Tier.NORMAL)
    Fleet(database).heartbeat(
        worker_id, WorkerStatus(model, SLOTS, "", Throughput(10_000, [0] * 4)), 3600
    )
    dispatcher = Dispatcher(database, broker, signals, lease_seconds=60)
    claims, seconds = Claims(database, signals, worker_id), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        dispatcher.repair()
        dispatcher.top_up()
        seconds.append(time.perf_counter() - start)
        if len(taken := claims.claim(_pull(broker, queue, JOBS_PER_ROUND))) < JOBS_PER_ROUND:
            raise RuntimeError(f"A round left only {len(taken)} jobs to take")
        claims.finish([Outcome(claim.attempt, result={}) for claim in taken])
    _pull(broker, queue, size)
    return seconds


def _pull(broker: Broker, queue: Queue, limit: int) -> list[str]:
    job_ids: list[str] = []
    while len(job_ids) < limit and (message := broker.pop(queue)):
        job_ids += message.job_ids
    return job_ids
