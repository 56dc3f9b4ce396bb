"""The swapper's steps on a real queue. The tests play the workers, which load in a second."""

from types import SimpleNamespace

import pytest

from gpu_worker import swapper
from gpu_worker.runtime.swappable import DeviceTurn
from jobs.model.job import Priority, Tier
from jobs.model.weights import ServedWeights
from jobs.monitoring.demand import read_waiting_work
from jobs.queue.fleet import WorkerStatus
from tests.support.api_client import chat
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded")


class SwappedDevice:
    """One device, whose loaded model starts no job unless a test says so."""

    def __init__(self, queue):
        self.now, self.loads, self.broken = 1000, [], set()
        self.runtimes = [
            SimpleNamespace(model=model, turn=turn, has_stopped=False, wake=lambda: None)
            for model, turn in ((MODEL, DeviceTurn(may_load=True)), (SPARE, None))
        ]
        self._swapper = swapper.Swapper(
            self.runtimes, 1, queue.database, queue.signals, clock=lambda: self.now
        )

    def run(self, seconds):
        """Return the models whose loads began meanwhile."""
        earlier = len(self.loads)
        for _ in range(seconds):
            self.now += 1
            self._swapper.step()
            for runtime in self.runtimes:
                self._play(runtime.model, runtime.turn)
        return self.loads[earlier:]

    def _play(self, model, turn):
        if turn and turn.leaves_for is not None:
            turn.is_over = True
        elif turn and turn.may_load and not turn.began_at:
            self.loads.append(model)
            turn.began_at = self.now - 1
            if model in self.broken:
                turn.error, turn.is_over = OSError(), True
            else:
                turn.loaded_at = turn.idle_since = self.now


@pytest.fixture
def device(queue):
    device = SwappedDevice(queue)
    assert device.run(60) == [MODEL]
    return device


def test_a_model_that_was_long_idle_gets_time_to_start_its_new_work(device, queue):
    queue.submit(body=chat(model=MODEL), priority="high")
    queue.submit(body=chat(model=SPARE), priority="low")
    assert device.run(5) == []
    assert device.run(5) == [SPARE]


def test_work_that_cannot_start_neither_thrashes_nor_holds_up_more_urgent_work(device, queue):
    for model in (MODEL, SPARE):
        queue.submit(body=chat(model=model))
    assert 2 < len(device.run(300)) <= 2 * 300 / swapper.IGNORED_SECONDS
    while not device.run(1):
        pass
    (other,) = {MODEL, SPARE} - {device.loads[-1]}
    queue.submit("other", body=chat(model=other), priority="high")
    assert device.run(3) == [other]


def test_a_paused_queue_loads_no_model(device, queue):
    with queue.database.write() as connection:
        connection.exec_driver_sql(f"INSERT INTO pauses VALUES ('{SPARE}', 1)")
    queue.submit(body=chat(model=SPARE))
    assert device.run(10) == []


def test_a_failed_load_is_tried_again_ever_later(device, queue):
    device.broken.add(SPARE)
    queue.submit(body=chat(model=SPARE))
    assert [len(device.run(seconds)) for seconds in (25, 15, 50, 15)] == [1, 1, 0, 1]


@pytest.mark.parametrize("fingerprint", [None, "fp_1"])
def test_a_model_is_loaded_for_a_pinned_batch_although_other_weights_serve_it(
    device, queue, fingerprint
):
    old = queue.add_worker(model=SPARE)
    queue.add_batch(5, model=SPARE, pin_weights=True, priority="high")
    queue.drain(old, Tier.HIGH, SPARE, limit=1)
    queue.add_worker(model=SPARE, cache_tag="2")
    standby = WorkerStatus(
        SPARE, 0, weights=ServedWeights(None, None, fingerprint), is_standby=True
    )
    queue.fleet.heartbeat(old.worker_id, standby, 600)
    queue.submit(body=chat(model=MODEL), priority="low")
    device.runtimes[0].turn.idle_since = None
    assert device.run(3) == [SPARE]


def test_the_age_of_work_in_flight_leaves_out_work_that_waits(queue):
    queue.submit("held")
    queue.let_time_pass("jobs", "created_at", 5000)
    running = queue.submit()
    queue.let_time_pass("jobs", "created_at", 1000)
    worker = queue.add_worker()
    queue.dispatcher.top_up()
    assert worker.claim([running])
    queue.fleet.leave(worker.worker_id)
    queue.tenants.change("held", max_running=1)
    queue.dispatcher.top_up()  # This recalls the capped tenant's job.
    work = read_waiting_work(queue.database)[MODEL][Priority.NORMAL]
    assert (work.oldest_seconds // 1000, work.oldest_in_flight // 1000) == (6, 1)
