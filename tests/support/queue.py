"""The queue's parts on a real database and broker, moved one step at a time by the test."""

from itertools import product

from jobs.background.due import due_batches
from jobs.background.retention import Retention
from jobs.batches.upkeep import Upkeep
from jobs.bodies import BODIES
from jobs.broker import TRANSPORT_OPTIONS, Broker, Queue
from jobs.claims import Claims, Outcome
from jobs.dispatch.dispatcher import Dispatcher
from jobs.fleet import Catalog, Fleet, Offer, Rates
from jobs.ids import new_id
from jobs.job import DEFAULT_TENANT, Tier
from jobs.limits import Limits
from jobs.monitoring.observer import Observer
from jobs.policies.scaling import ScalingTerms
from jobs.records import Key
from jobs.signals import Signals
from jobs.store import JobStore
from jobs.submission import NewJob, Submission
from jobs.tenants import Tenants
from tests.support.client import chat

MODEL, SPARE = "tiny", "spare"
NORMAL = Queue(MODEL, Tier.NORMAL)


def prompts(claims):
    return [claim.body["messages"][0]["content"] for claim in claims]


def echo(body):
    usage = {
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 1},
    }
    return {"id": "chatcmpl-", "text": body["messages"][0]["content"], "usage": usage}


class ManualQueue:
    def __init__(self, database, broker_url):
        self.database = database
        self.signals = Signals(broker_url)
        self.broker = Broker(broker_url)
        # RabbitMQ shows a message a moment after it is sent, and a test's next step looks at once.
        self.broker._template.transport_options = TRANSPORT_OPTIONS | {"confirm_publish": True}
        self.store = JobStore(database, self.signals)
        self.fleet = Fleet(database)
        self.tenants = Tenants(database)
        self.dispatcher = Dispatcher(database, self.broker, self.signals, lease_seconds=60)
        self.observer = Observer(database, ScalingTerms(), lease_seconds=60)
        self.fleet.announce(MODEL)
        for model, tier in product((MODEL, SPARE), Tier):  # the broker in memory outlives a test
            self.broker.pull(Queue(model, tier), 10**6)

    def submit(self, tenant=DEFAULT_TENANT, key=None, **fields):
        submission = Submission(**{"body": chat()} | fields)
        terms, catalog = self.tenants.terms(tenant), Catalog([MODEL, SPARE], default=MODEL)
        body = BODIES[submission.endpoint].read(submission.body)
        new = NewJob.of(submission, body, tenant, terms, catalog)
        return self.store.create(new, Key.of(key, submission.fingerprint())).id

    def step_batches(self, limits=None):
        """Does all that is due."""
        upkeep = Upkeep(self.database, self.signals, limits or Limits())
        while batch_ids := due_batches(self.database):
            for batch_id in batch_ids:
                list(upkeep.steps(batch_id))

    def take(self, count, tier=Tier.LOW):
        """A worker, and its claims on the next jobs."""
        worker = self.add_worker(slots=4 * count)  # whose window holds that many
        self.dispatcher.top_up()
        return worker, worker.claim(self.broker.pull(Queue(MODEL, tier), count))

    def drain(self, worker, tier=Tier.NORMAL, model=MODEL, limit=10**6):
        """Completes jobs one message at a time, as many as the dispatcher offers."""
        done = []
        while len(done) < limit:
            self.dispatcher.top_up()
            if not (job_ids := self.broker.pull(Queue(model, tier), 1)):
                break
            done += (claims := worker.claim(job_ids))
            worker.finish([Outcome(claim.attempt, result=echo(claim.body)) for claim in claims])
        return done

    def answer(self, count, tier=Tier.LOW):
        """Completes the next jobs, last first. An answer repeats its prompt."""
        worker, claims = self.take(count, tier)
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

    def add_worker(self, slots=4, lease_seconds=600, model=MODEL, revision="1", rate=None):
        worker_id = new_id("worker_")
        rates = rate and Rates(rate, [0] * len(Tier))
        self.fleet.heartbeat(worker_id, Offer(model, slots, revision, rates), lease_seconds)
        return Claims(self.database, self.signals, worker_id)

    def let_time_pass(self, table, columns, seconds):
        earlier = ", ".join(f"{name} = {name} - {seconds}" for name in columns.split())
        with self.database.write() as connection:
            connection.exec_driver_sql(f"UPDATE {table} SET {earlier}")
