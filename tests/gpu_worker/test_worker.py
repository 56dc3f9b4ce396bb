import multiprocessing
import threading
import time

import pytest

from gpu_worker import worker
from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime.engine_process import EngineProcess
from gpu_worker.runtime.local import LocalRuntime
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.timing import WorkerTiming
from jobs.messaging.broker import Broker
from jobs.messaging.signals import Published, SignalBus
from jobs.model.job import Status
from tests.support.api_client import chat, endless
from tests.support.queue import MODEL
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def preloaded_engine(monkeypatch):
    """Start engines from a fork server, so that torch is imported once and not for each test."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpu_worker.engine.loading"])
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: context)


def new_worker(queue, folder, signals, slots, clock=time.monotonic):
    source, options = ModelSource(MODEL, str(folder)), EngineOptions(max_batch_size=slots)
    broker, timing = Broker(queue.broker.url), WorkerTiming(lease=60, grace=0)
    return worker.Worker(
        LocalRuntime(EngineProcess(source, options)), queue.database, broker, signals, timing, clock
    )


@pytest.mark.stacks("embedded")
def test_a_crash_of_the_whole_worker_counts_only_against_the_suspect_job(
    queue, tiny_model, in_background, monkeypatch
):
    suspects, earlier = [queue.submit() for _ in range(3)], queue.add_worker()
    for _ in range(2):
        earlier.requeue([c.attempt for c in earlier.claim(suspects)], has_crashed=True)
    in_background(queue.dispatcher.run)
    monkeypatch.setattr(LocalRuntime, "_apply_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        new_worker(queue, tiny_model, queue.signals, slots=4).run(threading.Event())
    eventually(lambda: all(queue.job(job_id).status == Status.QUEUED for job_id in suspects))
    assert [claim.crashes for claim in earlier.claim(suspects)] == [3, 2, 2]


def test_signals_alone_start_a_job_and_free_a_cancelled_jobs_slot(
    queue, tiny_model, in_background, monkeypatch
):
    # Stopping the clock turns off the periodic polls, so the test passes only if signals arrive.
    queue.clock.stop()
    url, signals = queue.broker.url, queue.signals
    if queue.broker.is_shared:
        # The worker gets its own signal bus, as it would on another machine.
        signals = SignalBus(url)
        for end in (signals, queue.signals):
            in_background(end.run_sender, end.run_receiver)
    running = new_worker(queue, tiny_model, signals, 1, queue.clock)
    in_background(running.run, queue.dispatcher.run)
    eventually(lambda: running.is_ready)

    blocker = queue.submit(body=endless())
    eventually(lambda: queue.job(blocker).status == Status.IN_PROGRESS)
    behind = queue.submit(body=chat(max_tokens=2))
    finished = []
    monkeypatch.setattr(running._claims, "finish", finished.extend)
    queue.store.cancel("default", blocker)
    eventually(lambda: finished)
    assert [outcome.attempt.job_id for outcome in finished] == [behind]


@pytest.mark.stacks("embedded")
def test_an_assignment_alone_starts_a_job_on_the_worker_that_holds_its_prefix(
    queue, tiny_model, in_background
):
    # With the clock stopped, the worker makes no periodic polls of the broker. The second job must
    # therefore reach it by the dispatcher's direct assignment.
    queue.clock.stop()
    # A second worker is needed, because jobs are not assigned by prefix when there is only one.
    queue.add_worker()
    assignments, holder = [], new_worker(queue, tiny_model, queue.signals, 1, queue.clock)
    queue.signals.listen(Published, lambda signal: assignments.extend(signal.assignments))
    in_background(holder.run, queue.dispatcher.run)
    eventually(lambda: holder.is_ready)

    def run():
        job_id = queue.submit(body=chat("document " * 40, max_tokens=2))
        eventually(lambda: queue.job(job_id).status == Status.COMPLETED)
        return job_id

    _, second = run(), run()
    assert assignments == [(holder.id, (second,))]


@pytest.mark.stacks("embedded")
def test_an_idle_worker_takes_an_urgent_job_without_the_dispatcher_unless_it_is_capped(
    queue, tiny_model, in_background
):
    in_background((idle := new_worker(queue, tiny_model, queue.signals, slots=4)).run)
    eventually(lambda: idle.is_ready)
    queue.tenants.change("capped", max_running=1)
    body = chat(max_tokens=1)
    capped, normal = queue.submit("capped", priority="high", body=body), queue.submit(body=body)
    urgent = queue.submit(priority="high", body=body)
    eventually(lambda: queue.job(urgent).status == Status.COMPLETED)
    assert queue.store.get("capped", capped).status == queue.job(normal).status == Status.QUEUED


@pytest.mark.stacks("embedded")
def test_a_worker_hands_back_jobs_whose_choices_exceed_its_slots(queue, tiny_model, in_background):
    job_ids = [queue.submit(body=endless(n=20)) for _ in range(4)]
    in_background(queue.dispatcher.run, new_worker(queue, tiny_model, queue.signals, slots=16).run)
    eventually(lambda: queue.job(job_ids[0]).started_at)
    eventually(lambda: [queue.job(job_id).attempts for job_id in job_ids] == [1, 0, 0, 0])
