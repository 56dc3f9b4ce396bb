import threading

from gpu_worker.heartbeat import Heartbeat, WorkerTiming
from jobs.queue.fleet import WorkerStatus
from tests.support.queue import MODEL
from tests.support.waiting import eventually


def test_a_stalled_worker_loses_its_lease_though_its_process_lives(queue):
    # The stall handler only sets this event, as if the engine could not be killed.
    stalled = threading.Event()
    heartbeat = Heartbeat(
        queue.fleet,
        "w",
        lambda: WorkerStatus(MODEL, 1),
        WorkerTiming(lease=0.5, stall=0.2),
        stalled.set,
    )
    heartbeat.start()
    eventually(lambda: stalled.is_set() and not queue.fleet.workers())
    eventually(lambda: heartbeat.note_progress() or queue.fleet.workers())
    heartbeat.stop()
