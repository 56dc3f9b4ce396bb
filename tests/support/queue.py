"""The queue's components on a real database and broker, driven step by step by a test."""

from itertools import product
from types import SimpleNamespace

from jobs.background.retention import Retention
from jobs.background.task_scheduler import due_batches
from jobs.background.tasks import batch_steps
from jobs.batches.store import BatchStore, Creator
from jobs.dispatch.dispatcher import Dispatcher
from jobs.files.store import FileStore
from jobs.messaging.broker import Broker, Queue
from jobs.messaging.signals import SignalBus
from jobs.model.api_requests import BatchRequest, JobRequest, UploadRequest
from jobs.model.attempt import Outcome
from jobs.model.catalog import Catalog
from jobs.model.ids import new_id
from jobs.model.job import DEFAULT_TENANT, Tier
from jobs.model.limits import Limits
from jobs.model.weights import ServedWeights
from jobs.monitoring.monitor import Monitor
from jobs.policies.order import Order
from jobs.policies.quota import DEFAULT_QUOTA
from jobs.policies.scaling import ScalingConfig
from jobs.queue.backlog_stats import BacklogStats
from jobs.queue.claim import Claims
from jobs.queue.fleet import Fleet, Throughput, WorkerStatus
from jobs.queue.store import JobStore
from jobs.queue.submit import Submitter
from jobs.tenants.store import Tenants
from jobs.webhooks.guard import AddressGuard
from tests.support.api_client import chat
from tests.support.batches import CHAT, jsonl, numbered
from tests.support.clock import ManualClock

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


class PullingBroker(Broker):
    def pull(self, queue, limit):
        """Take whole messages until they hold at least `limit` job ids, or the queue is empty."""
        job_ids = []
        while len(job_ids) < limit and (message := self.pop(queue)):
            job_ids += message.job_ids
        return job_ids


class ManualQueue:
    def __init__(self, database, broker_url):
        self.database = database
        self.signals = SignalBus(broker_url)
        self.broker = PullingBroker(broker_url)
        # RabbitMQ makes a message visible shortly after it is sent. Publisher confirms make
        # `publish` wait for that, so the test's next step sees the message.
        self.broker._connector.template.transport_options["confirm_publish"] = True
        self.clock, self.stats_clock = ManualClock(), ManualClock()
        self.order = Order.ARRIVAL
        self.store = JobStore(database, self.signals)
        self.fleet = Fleet(database)
        self.tenants = Tenants(database)
        self.dispatcher = Dispatcher(
            database,
            self.broker,
            self.signals,
            lease_seconds=60,
            stats=BacklogStats(database, self.stats_clock),
            clock=self.clock,
        )
        self.monitor = Monitor(database, ScalingConfig(), lease_seconds=60)
        self.fleet.announce(MODEL)
        # The in-memory broker keeps messages from earlier tests, so its queues are emptied.
        for queue in product((MODEL, SPARE, "third"), Tier, ("", "fp_1")):
            self.broker.pull(Queue(*queue), 10**6)

    def submit(self, tenant=DEFAULT_TENANT, key=None, **fields):
        """Queue a job without admission control, so that a test can build any backlog."""
        submitter = Submitter(
            self.database,
            self.signals,
            SimpleNamespace(admit=lambda _: None),
            AddressGuard(["127.0.0.1"]),
            lambda: Catalog([MODEL, SPARE], default=MODEL),
            self.order,
        )
        request = JobRequest(**{"body": chat()} | fields)
        job, _ = submitter.submit(tenant, request, idempotency_key=key)
        return job.id

    def settle(self):
        """Let the dispatcher make the moves and recalls that are due, and fill the broker."""
        for _ in range(2):
            self.dispatcher.top_up()
            self.dispatcher.repair()
        self.dispatcher.top_up()

    def add_batch(self, count, model=MODEL, **options):
        """Create a batch of `count` short lines, and validate it."""
        upload = FileStore(self.database).begin_upload(DEFAULT_TENANT)
        upload.append(jsonl(numbered(count)))
        file = upload.finish("in.jsonl", UploadRequest(purpose="batch"), Limits(), None)
        creator = Creator(DEFAULT_TENANT, DEFAULT_QUOTA, Catalog([model], default=model), None)
        request = BatchRequest(input_file_id=file.id, endpoint=CHAT, **options)
        BatchStore(self.database, self.signals).create(creator, request)
        self.step_batches()

    def pull_all(self):
        return [job_id for tier in Tier for job_id in self.broker.pull(Queue(MODEL, tier), 10**6)]

    def step_batches(self, limits=None):
        """Run the background work of every due batch, until no batch is due."""
        while batch_ids := due_batches(self.database):
            for batch_id in batch_ids:
                list(batch_steps(self.database, self.signals, limits or Limits(), batch_id))

    def take(self, count, tier=Tier.LOW):
        """Add a worker, and return it with its claims on up to `count` of the next jobs."""
        # The dispatcher fills the broker to at least a quarter of the workers' slots. With this
        # many slots, `count` jobs reach the broker if that many are waiting.
        worker = self.add_worker(slots=4 * count)
        self.dispatcher.top_up()
        return worker, worker.claim(self.broker.pull(Queue(MODEL, tier), count))

    def drain(self, worker, tier=Tier.NORMAL, model=MODEL, limit=10**6, pin=""):
        """Dispatch and complete jobs one message at a time, and return their claims in order."""
        done = []
        while len(done) < limit:
            self.dispatcher.top_up()
            if not (job_ids := self.broker.pull(Queue(model, tier, pin), 1)):
                break
            done += (claims := worker.claim(job_ids))
            worker.finish([Outcome(claim.attempt, result=echo(claim.body)) for claim in claims])
        return done

    def answer(self, count, tier=Tier.LOW, reply=echo):
        """Claim up to `count` jobs and complete them in reverse order, by default with an echo."""
        worker, claims = self.take(count, tier)
        worker.finish([Outcome(claim.attempt, result=reply(claim.body)) for claim in claims[::-1]])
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

    def add_worker(self, slots=4, lease_seconds=600, model=MODEL, cache_tag="1", rate=None):
        """Register a worker whose fingerprint is `fp_` followed by its cache tag."""
        worker_id = new_id("worker_")
        rates = rate and Throughput(rate, [0] * len(Tier))
        weights = ServedWeights(f"org/{model}", "c0ffee", f"fp_{cache_tag}")
        status = WorkerStatus(model, slots, cache_tag, rates, weights=weights)
        self.fleet.heartbeat(worker_id, status, lease_seconds)
        return Claims(self.database, self.signals, worker_id)

    def let_time_pass(self, table, columns, seconds):
        """Simulate the passing of time, by moving the named time columns of every row back."""
        earlier = ", ".join(f"{name} = {name} - {seconds}" for name in columns.split())
        with self.database.write() as connection:
            connection.exec_driver_sql(f"UPDATE {table} SET {earlier}")
