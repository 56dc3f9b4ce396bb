"""The queue's parts on a real database and broker, moved one step at a time by the test."""

from jobs.broker import Broker, Queue
from jobs.claims import Claims
from jobs.dispatcher import Dispatcher
from jobs.fleet import Fleet
from jobs.ids import new_id
from jobs.job import DEFAULT_TENANT, Priority
from jobs.signals import Signals
from jobs.store import JobStore
from jobs.submission import Submission
from tests.support.client import chat

MODEL = "tiny"
NORMAL = Queue(MODEL, Priority.NORMAL)


class ManualQueue:
    def __init__(self, database, broker_url):
        self.database = database
        self.signals = Signals(broker_url)
        self.broker = Broker(broker_url)
        self.store = JobStore(database, self.signals)
        self.fleet = Fleet(database)
        self.dispatcher = Dispatcher(database, self.broker, self.signals, lease_seconds=60)
        self.fleet.announce(MODEL)
        for priority in Priority:  # the broker in memory outlives a test
            self.broker.pull(Queue(MODEL, priority), 10**6)

    def submit(self, tenant=DEFAULT_TENANT, key=None, **fields):
        return self.store.create(tenant, Submission(**{"body": chat()} | fields), MODEL, key).id

    def job(self, job_id):
        return self.store.get(DEFAULT_TENANT, job_id)

    def add_worker(self, slots=4, lease_seconds=600):
        worker_id = new_id("worker")
        self.fleet.heartbeat(worker_id, MODEL, slots, lease_seconds)
        return Claims(self.database, self.signals, worker_id)
