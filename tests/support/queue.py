"""The queue's parts on a real database and broker, moved one step at a time by the test."""

from jobs.background.due import due_batches
from jobs.background.retention import Retention
from jobs.batches.upkeep import Upkeep
from jobs.broker import TRANSPORT_OPTIONS, Broker, Queue
from jobs.claims import Claims, Outcome
from jobs.dispatcher import Dispatcher
from jobs.fleet import Fleet
from jobs.ids import new_id
from jobs.job import DEFAULT_TENANT, Priority
from jobs.limits import Limits
from jobs.records import Key
from jobs.signals import Signals
from jobs.store import JobStore
from jobs.submission import Submission
from tests.support.client import chat

MODEL = "tiny"
NORMAL = Queue(MODEL, Priority.NORMAL)


def echo(body):
    usage = {
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 1},
    }
    return {"text": body["messages"][0]["content"], "usage": usage}


class ManualQueue:
    def __init__(self, database, broker_url):
        self.database = database
        self.signals = Signals(broker_url)
        self.broker = Broker(broker_url)
        # RabbitMQ shows a message a moment after it is sent, and a test's next step looks at once.
        self.broker._template.transport_options = TRANSPORT_OPTIONS | {"confirm_publish": True}
        self.store = JobStore(database, self.signals)
        self.fleet = Fleet(database)
        self.dispatcher = Dispatcher(database, self.broker, self.signals, lease_seconds=60)
        self.fleet.announce(MODEL)
        for priority in Priority:  # the broker in memory outlives a test
            self.broker.pull(Queue(MODEL, priority), 10**6)

    def submit(self, tenant=DEFAULT_TENANT, key=None, **fields):
        submission = Submission(**{"body": chat()} | fields)
        return self.store.create(
            tenant, submission, MODEL, Key.of(key, submission.fingerprint())
        ).id

    def step_batches(self, limits=None):
        """Does all that is due."""
        upkeep = Upkeep(self.database, self.signals, limits or Limits())
        while batch_ids := due_batches(self.database):
            for batch_id in batch_ids:
                list(upkeep.steps(batch_id))

    def take(self, count, priority=Priority.LOW):
        """A worker, and its claims on the next jobs."""
        worker = self.add_worker(slots=count)
        self.dispatcher.top_up()
        return worker, worker.claim(self.broker.pull(Queue(MODEL, priority), count))

    def answer(self, count, priority=Priority.LOW):
        """Completes the next jobs, last first. An answer repeats its prompt."""
        worker, claims = self.take(count, priority)
        worker.finish([Outcome(claim.attempt, result=echo(claim.body)) for claim in claims[::-1]])
        return claims

    def erase_expired(self, older_than=86_400):
        list(Retention(self.database, older_than).steps())

    def count_rows(self, *tables):
        with self.database.read() as connection:
            return [
                connection.exec_driver_sql(f"SELECT count(*) FROM {t}").scalar() for t in tables
            ]

    def job(self, job_id):
        return self.store.get(DEFAULT_TENANT, job_id)

    def add_worker(self, slots=4, lease_seconds=600):
        worker_id = new_id("worker_")
        self.fleet.heartbeat(worker_id, MODEL, slots, lease_seconds)
        return Claims(self.database, self.signals, worker_id)

    def let_time_pass(self, table, columns, seconds):
        earlier = ", ".join(f"{name} = {name} - {seconds}" for name in columns.split())
        with self.database.write() as connection:
            connection.exec_driver_sql(f"UPDATE {table} SET {earlier}")
