"""Tests that dispatch stays cheap and complete while a snapshot keeps PostgreSQL's dead rows."""

import contextlib

import pytest
import sqlalchemy as sa

from jobs.db.tables.jobs import CURRENT_EPOCH, OLDEST_EPOCH
from jobs.dispatch import dead_rows
from jobs.dispatch.dead_rows import ScanThrottle
from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from tests.support.clock import ManualClock
from tests.support.postgresql import open_snapshot
from tests.support.queue import NORMAL, SPARE

pytestmark = pytest.mark.stacks("redis")


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(dead_rows, "JOBS_PER_EPOCH", 1)


@pytest.fixture
def snapshot(database_url):
    with open_snapshot(database_url):
        yield


def oldest_epoch(queue):
    with queue.database.read() as connection:
        return connection.scalar(sa.select(OLDEST_EPOCH))


def run_jobs(queue, worker, count):
    for _ in range(count):
        (claim,) = worker.claim([queue.submit(priority="high")])
        worker.finish([Outcome(claim.attempt, result={})])
        queue.dispatcher.repair()


@contextlib.contextmanager
def rows_visited(queue):
    """Yield a list that gets the number of index entries of `jobs` that each query has read."""
    counts, engine = [], queue.database._backend.engine
    query = """
        SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index
        WHERE indrelid = 'jobs'::regclass"""

    def count_entries(connection, cursor, statement, parameters, *_):
        if statement.lstrip().startswith(("SELECT", "WITH")):
            driver = cursor.connection
            with driver.transaction(force_rollback=True):
                (before,) = driver.execute(query).fetchone()
                driver.execute(statement, parameters)
                counts.append(driver.execute(query).fetchone()[0] - before)

    sa.event.listen(engine, "before_cursor_execute", count_entries)
    yield counts
    sa.event.remove(engine, "before_cursor_execute", count_entries)


def make_scans_slow(queue):
    queue.clock.stop()
    queue.clock.seconds_per_reading = 0.05


def test_jobs_that_outlive_many_epochs_are_still_found(queue):
    worker = queue.add_worker()
    running, dispatched = queue.submit(), queue.submit()
    queue.dispatcher.top_up()
    (claim,) = worker.claim(queue.broker.pull(NORMAL, 1))
    run_jobs(queue, worker, 20)
    assert oldest_epoch(queue) >= 3
    assert worker.held() == {claim.attempt}

    # The repair has to notice both the lost message and the lost worker.
    queue.broker.pull(NORMAL, 1)
    queue.fleet.leave(worker.worker_id)
    for _ in range(2):
        queue.dispatcher.repair()
    done = queue.drain(queue.add_worker())
    assert [claim.attempt.job_id for claim in done] == [running, dispatched]


def test_no_epoch_closes_while_a_transaction_may_still_commit_a_job_in_it(queue):
    worker = queue.add_worker()
    (claim,) = worker.claim([queue.submit()])
    worker.finish([Outcome(claim.attempt, result={})])
    with queue.database.write() as connection:
        connection.execute(sa.select(CURRENT_EPOCH))
        queue.dispatcher.repair()
        assert oldest_epoch(queue) == 0
    queue.dispatcher.repair()
    assert oldest_epoch(queue) == 1


@pytest.mark.parametrize("tier", [Tier.NORMAL, Tier.LOW], ids=["jobs", "lines"])
def test_a_round_of_dispatch_passes_over_few_dead_rows(queue, snapshot, tier):
    count, worker = 100, queue.add_worker(slots=32)
    if tier == Tier.LOW:
        queue.add_batch(count)
    else:
        for _ in range(count):
            queue.submit(expires_in=600, fallback_models=[SPARE])
        queue.let_time_pass("jobs", "place", 60)
    for _ in range(count // 10):
        queue.drain(worker, tier, limit=10)
        queue.dispatcher.repair()
    # The scans may pass over no dead row at all. This live one shows that they are counted.
    worker.claim([queue.submit(priority="high")])
    make_scans_slow(queue)
    for _ in range(2):
        queue.dispatcher.repair()
        queue.dispatcher.top_up()
    queue.clock.seconds_per_reading = 0
    with rows_visited(queue) as counts:
        queue.dispatcher.repair()
        queue.dispatcher.top_up()
        worker.held()
        queue.fleet.workers()
    assert 0 < max(counts) < count / 2, counts


def test_slow_scans_delay_only_returned_work_and_lose_none(queue):
    worker = queue.add_worker(slots=2)
    queue.add_batch(3)
    queue.submit()
    queue.let_time_pass("jobs", "place", 60)
    make_scans_slow(queue)
    queue.dispatcher.top_up()
    claims = worker.claim(queue.pull_all())
    for _ in range(2):
        queue.dispatcher.top_up()
    worker.requeue([claim.attempt for claim in claims], has_crashed=False)
    new = {queue.submit(), queue.submit("other"), queue.submit(priority="high")}
    queue.clock.seconds_per_reading = 0

    queue.dispatcher.top_up()
    everything = new | {claim.attempt.job_id for claim in claims}
    assert new <= (first := set(queue.pull_all())) < everything
    queue.clock.advance(dead_rows.MAX_REST_SECONDS)
    queue.dispatcher.top_up()
    assert first | set(queue.pull_all()) == everything


def test_a_scan_rests_only_after_being_slow_twice_in_a_row(database):
    (clock := ManualClock()).stop()
    throttle, allowed = ScanThrottle(database, clock), []
    for seconds in (30, 0, 30, 0.11):
        with throttle.timing("scan"):
            clock.advance(seconds)
        allowed.append(throttle.allows("scan"))
    assert allowed == [True, True, True, False]
    assert throttle.allows(SPARE)
    clock.advance(5.01)
    assert throttle.allows("scan")


@pytest.mark.stacks("embedded")
def test_no_scan_rests_on_sqlite(database):
    (clock := ManualClock()).seconds_per_reading = 1
    throttle = ScanThrottle(database, clock)
    for _ in range(3):
        with throttle.timing("scan"):
            pass
    assert throttle.allows("scan")
