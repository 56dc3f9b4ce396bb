"""Tests that faults of the broker, the database or a process lose and repeat no job."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import kombu
import pytest
import sqlalchemy as sa

from jobs.background.task_scheduler import due_deliveries
from jobs.db.leases import lease_rows
from jobs.db.tables.webhooks import deliveries
from jobs.dispatch.dispatcher import Dispatcher
from jobs.messaging.broker import Broker, JobMessage
from jobs.model.attempt import Outcome
from jobs.model.errors import BrokerUnavailable, DatabaseUnavailable, Outage
from tests.support.proxy import Proxy
from tests.support.queue import NORMAL
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
EVERY_BROKER = pytest.mark.stacks("embedded", "redis", "rabbitmq")


def repair_and_dispatch(queue, times=1):
    for _ in range(times):
        with Outage("The test"):
            queue.dispatcher.repair()
            queue.dispatcher.top_up()


@pytest.mark.stacks("redis", "rabbitmq")
def test_work_goes_on_after_the_broker_is_flushed(queue, broker):
    before, worker = queue.submit(), queue.add_worker()
    repair_and_dispatch(queue)
    broker.flush()
    after, claimed = queue.submit(), set()

    def take():
        repair_and_dispatch(queue)
        with Outage("The test"):
            claimed.update(c.attempt for c in worker.claim(queue.broker.pull(NORMAL, 9)))
        return claimed == {(before, 1), (after, 1)}

    eventually(take)


@EVERY_BROKER
def test_a_job_that_outlasts_every_timeout_runs_once(queue):
    job_id, worker = queue.submit(expires_in=60), queue.add_worker()
    repair_and_dispatch(queue)
    (claim,) = worker.claim(queue.broker.pull(NORMAL, 9))
    # Close the connection, which would make the broker redeliver any unacknowledged message.
    queue.broker.close()
    queue.let_time_pass("jobs", "created_at started_at expires_at", 30 * 86_400)
    repair_and_dispatch(queue, 3)
    assert queue.broker.pull(NORMAL, 9) == []
    worker.finish([Outcome(claim.attempt, result={})])
    assert (queue.job(job_id).status, queue.job(job_id).attempts) == ("completed", 1)


def test_two_dispatchers_and_task_schedulers_do_nothing_twice(queue):
    url = "http://127.0.0.1:9/"
    orphan, _ = queue.submit(), queue.submit(expires_in=1e-9, webhook_url=url)
    queue.add_worker(lease_seconds=-1).claim([orphan])
    worker, together = queue.add_worker(), threading.Barrier(2)

    def act(_):  # Both threads act as if they held the dispatcher's lease.
        copy = Dispatcher(queue.database, Broker(queue.broker.url), queue.signals, 60)
        together.wait()
        copy.repair()
        copy.top_up()
        together.wait()
        due = due_deliveries(queue.database)
        together.wait()
        return lease_rows(queue.database, deliveries, due, 60)

    with ThreadPoolExecutor(2) as threads:
        assert sorted(map(len, threads.map(act, range(2)))) == [0, 1]
    repair_and_dispatch(queue)
    (claim,) = worker.claim(queue.broker.pull(NORMAL, 9))
    assert (claim.attempt, claim.crashes) == ((orphan, 2), 1)


def test_after_an_outage_workers_get_time_to_renew_their_leases(queue):
    job_id = queue.submit()
    queue.clock.stop()
    queue.add_worker(lease_seconds=60).claim([job_id])
    queue.dispatcher.repair()
    queue.let_time_pass("workers", "expires_at", 100)
    statuses = []
    for seconds in (100, 20, 20):
        queue.clock.advance(seconds)
        queue.dispatcher.repair()
        statuses.append(queue.job(job_id).status)
    assert statuses == ["in_progress", "in_progress", "queued"]


def test_a_new_dispatcher_gives_workers_time_to_renew_their_leases(queue, in_background):
    silent, orphan = queue.submit(), queue.submit()
    gone = queue.add_worker()
    gone.claim([orphan])
    queue.fleet.leave(gone.worker_id)
    queue.add_worker(lease_seconds=-1).claim([silent])
    in_background(Dispatcher(queue.database, Broker(queue.broker.url), queue.signals, 600).run)
    eventually(lambda: queue.job(orphan).status == "queued")
    assert queue.job(silent).status == "in_progress"


def test_a_heartbeat_makes_a_forgotten_model_known_again(queue):
    queue.fleet.reset(keep_models=[])
    queue.add_worker()
    assert [model.name for model in queue.fleet.models()] == [NORMAL.model]


@pytest.mark.stacks("redis")
def test_a_process_that_freezes_in_a_transaction_loses_its_locks(queue, database):
    job_id, timeout = queue.submit(), "idle_in_transaction_session_timeout"
    with database.read() as connection:
        assert connection.exec_driver_sql(f"SHOW {timeout}").scalar() == "10s"

    def freeze_while_the_job_is_cancelled():
        with database.write() as connection:
            connection.exec_driver_sql("UPDATE jobs SET status = 'completed'")
            # Shorten the idle-in-transaction timeout, so that the test need not wait 10 s.
            connection.exec_driver_sql(f"SET LOCAL {timeout} = '100ms'")
            queue.store.cancel("default", job_id)

    with pytest.raises(DatabaseUnavailable):
        freeze_while_the_job_is_cancelled()
    assert queue.job(job_id).status == "cancelled"


@pytest.mark.stacks("redis")
def test_connections_that_drop_as_fast_as_they_are_made_are_an_outage(database):
    @sa.event.listens_for(database._backend.engine, "checkout")
    def dropped(*_):
        raise sa.exc.InvalidatePoolError

    with pytest.raises(DatabaseUnavailable):
        database.ping()


def test_losing_the_broker_between_two_publishes_is_an_outage(redis_server):
    with Proxy(redis_server.port) as proxy:
        broker = Broker(f"redis://127.0.0.1:{proxy.port}")
        broker.publish(NORMAL, [JobMessage(["first"])])
    with pytest.raises(BrokerUnavailable):
        broker.publish(NORMAL, [JobMessage(["second"])])


@EVERY_BROKER
def test_only_ids_are_read_from_a_message(queue):
    with queue.broker.connected() as connection:
        queue.broker.depth(NORMAL)
        kombu.Producer(connection.default_channel, routing_key=NORMAL.name).publish(
            pickle.dumps(print), content_type="application/x-python-serialize"
        )
    job_id = queue.submit()
    queue.add_worker()
    repair_and_dispatch(queue)
    assert eventually(lambda: queue.broker.pull(NORMAL, 9)) == [job_id]
