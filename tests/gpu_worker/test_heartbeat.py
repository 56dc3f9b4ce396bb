import threading

from gpu_worker.heartbeat import Heartbeat
from gpu_worker.timing import WorkerTiming
from jobs.queue.fleet import WorkerStatus
from tests.support.queue import MODEL
from tests.support.waiting import eventually


def test_a_stalled_worker_loses_its_lease_though_its_process_lives(queue):
    # A real stall handler kills the engine. This one only sets an event, as if the kill failed.
    stalled = threading.Event()
    heartbeat = Heartbeat(
        queue.fleet,
        "w",
        lambda: WorkerStatus(MODEL, 1),
        WorkerTiming(lease=0.5, stall=0.2),
        stalled.set,
    )
    heartbeat.beat()
    eventually(lambda: stalled.is_set() and not queue.fleet.workers())
    eventually(lambda: heartbeat.note_progress() or queue.fleet.workers())
    heartbeat.stop()
