"""A batch's lines spill to its fallback models, and each line still ends exactly once."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from jobs.db.tables.batches import sub_batches
from jobs.db.tables.jobs import LOAD, QUEUED, RUNNING, jobs
from jobs.dispatch.spilling import (
    RUNNABLE_WITH_FALLBACK,
    STALLED_SECONDS,
    UNMEASURED_OVERDUE_SECONDS,
)
from jobs.messaging.broker import Queue
from jobs.model.api_requests import BatchRequest, RetryRequest
from jobs.model.attempt import Outcome
from jobs.model.job import Priority, Tier
from jobs.policies.fallback import MAX_SPILL_FAILURES
from jobs.queue.pauses import set_paused
from tests.support.api_client import chat
from tests.support.batches import CHAT, line, numbered
from tests.support.queue import MODEL, SPARE, echo, prompts

pytestmark = [
    pytest.mark.stacks("embedded", long=["redis"]),
    pytest.mark.usefixtures("fresh_counts"),
]
on_both_databases = pytest.mark.stacks("embedded", "redis")

THIRD = "third"
HOUR = 3600
# A worker with two slots has a window of four lines, however fast it is.
SLOTS, WINDOW = 2, 4


class ModelWorker:
    """A worker of one model, which the test steps by hand."""

    def __init__(self, queue, model, **options):
        self.queue, self.model = queue, model
        self.claims = queue.add_worker(slots=SLOTS, model=model, cache_tag=model, **options)

    def claim(self, count=WINDOW):
        return self.claims.claim(self.queue.broker.pull(Queue(self.model, Tier.LOW), count))

    def finish(self, claims):
        model = {"model": self.model}
        self.claims.finish([Outcome(claim.attempt, echo(claim.body) | model) for claim in claims])

    def fail(self, claims):
        error = {"code": "invalid_request", "message": "The prompt is too long."}
        self.claims.finish([Outcome(claim.attempt, error=error) for claim in claims])
        assert_counts_match_lines(self.queue)

    def take(self, count=WINDOW):
        self.queue.dispatcher.top_up()
        return self.claim(count)

    def step(self, count=WINDOW):
        """Run one round of dispatch, answer up to `count` jobs, and return their claims."""
        self.finish(claims := self.take(count))
        assert_counts_match_lines(self.queue)
        return claims

    def drain(self):
        """Answer jobs until none is dispatched to this model, and return their number."""
        answered = 0
        while claims := self.step(100):
            answered += len(claims)
        return answered

    def die(self):
        self.queue.fleet.leave(self.claims.worker_id)


def assert_counts_match_lines(queue):
    key = jobs.c.batch_id, jobs.c.model
    lines = sa.select(*key, *LOAD).where(QUEUED | RUNNING, key[0].is_not(None)).group_by(*key)
    counts = sa.select(*sub_batches.c["batch_id", "model", "lines", "tokens"])
    counts = counts.where((sub_batches.c.lines != 0) | (sub_batches.c.tokens != 0))
    with queue.database.read() as connection:
        assert sorted(connection.execute(counts)) == sorted(connection.execute(lines))


def wait(queue, seconds):
    queue.let_time_pass("batches", "waiting_since paused_at", seconds)


def stall(queue):
    queue.let_time_pass("jobs", "dispatched_at", STALLED_SECONDS + 1)
    queue.dispatcher.repair()


def run_for(queue, seconds):
    queue.let_time_pass("jobs", "started_at", seconds)
    queue.dispatcher.repair()
    assert_counts_match_lines(queue)


@pytest.fixture(autouse=True)
def known_models(queue):
    for model in (SPARE, THIRD):
        queue.fleet.announce(model)


@pytest.fixture
def own(queue):
    return ModelWorker(queue, MODEL)


@pytest.fixture
def spare(queue):
    return ModelWorker(queue, SPARE)


@pytest.fixture
def start(batches, queue):
    def start(lines, **options):
        defaults = {"model": MODEL, "fallback_models": [SPARE], "fallback_after": 0}
        batch = batches.create(lines, **defaults | options)
        queue.step_batches()
        return batch

    return start


@pytest.fixture
def answered_by(batches, client):
    """Count an ended batch's results by model, and check that each line's job names the same."""

    def answered_by(batch):
        output, _ = batches.files(batch)
        models = {r["response"]["request_id"]: r["response"]["body"]["model"] for r in output}
        listed = client.get("/v1/jobs", params={"batch_id": batch.id, "limit": 100}).json()["data"]
        assert {job["id"]: job["model"] for job in listed if job["id"] in models} == models
        return Counter(models.values())

    return answered_by


def test_a_batch_shows_its_fallback_settings(start, batches):
    plain = batches.now(batches.create(numbered(1)))
    assert (plain.fallback_models, plain.fallback_after) == ([], 60)
    batch = batches.now(start(numbered(1), fallback_models=[THIRD, SPARE], fallback_after=1.5))
    assert (batch.fallback_models, batch.fallback_after) == ([THIRD, SPARE], 1.5)


def test_invalid_settings_are_refused_by_name_on_a_batch_and_on_a_retry(start, client, queue):
    ended = start(numbered(1, temperature=-1))
    new = {"input_file_id": ended.input_file_id, "endpoint": CHAT}
    for name, value, status in (
        ("fallback_models", ["unknown"], 404),
        ("fallback_models", SPARE, 400),
        ("fallback_models", [SPARE] * 9, 400),
        ("fallback_after", -1, 400),
    ):
        for path, fields in (("/v1/batches", new), (f"/v1/batches/{ended.id}/retry", {})):
            response = client.post(path, json=fields | {name: value})
            assert (response.status_code, response.json()["error"]["param"]) == (status, name)
    assert queue.count_rows("batches") == [1]


def test_a_retry_inherits_the_settings_and_may_override_them(start, client):
    batch = start(numbered(1, temperature=-1), fallback_after=7)
    for changes, expected in (
        ({}, ([SPARE], 7)),
        ({"fallback_models": []}, ([], 7)),
        ({"fallback_models": [THIRD], "fallback_after": 0}, ([THIRD], 0)),
    ):
        retry = client.post(f"/v1/batches/{batch.id}/retry", json=changes).json()
        assert (retry["fallback_models"], retry["fallback_after"]) == expected


def test_requests_without_fallback_keep_the_fingerprints_that_are_stored():
    request = BatchRequest.read({"input_file_id": "file-1", "endpoint": CHAT})
    assert request.fingerprint().startswith("7b6724f07a85b79d")
    assert RetryRequest.read({}).fingerprint().startswith("44136fa355b3678a")


@on_both_databases
def test_each_model_takes_lines_at_its_own_pace_until_the_batch_ends(
    start, own, spare, answered_by
):
    batch = start(numbered(60))
    for _ in range(10):
        assert (len(own.step(4)), len(spare.step(1))) == (4, 1)
    own.drain()
    assert spare.drain() <= WINDOW
    assert answered_by(batch).total() == 60


def test_lines_that_their_own_model_has_room_for_do_not_spill(start, own, spare, answered_by):
    # The models take turns to go first in a round of dispatch, so this is tried twice.
    for _ in range(2):
        batch = start(numbered(WINDOW))
        assert (spare.drain(), own.drain()) == (0, WINDOW)
        assert answered_by(batch) == {MODEL: WINDOW}


def test_each_fallback_model_joins_after_one_more_wait(start, queue, own, spare):
    third = ModelWorker(queue, THIRD)
    start(numbered(40), fallback_models=[SPARE, THIRD], fallback_after=HOUR)
    for expected in ([True, False, False], [True, True, False], [True, True, True]):
        assert [bool(worker.step()) for worker in (own, spare, third)] == expected
        wait(queue, HOUR)


def test_the_own_model_and_models_without_a_worker_are_skipped_in_the_list(
    start, queue, own, spare
):
    start(numbered(20), fallback_models=[MODEL, THIRD, SPARE], fallback_after=HOUR)
    wait(queue, HOUR)
    assert spare.step()


@on_both_databases
@pytest.mark.parametrize("is_validated", [False, True])
def test_time_spent_validating_or_paused_does_not_count(
    batches, client, queue, spare, is_validated
):
    batch = batches.create(numbered(20), model=MODEL, fallback_models=[SPARE], fallback_after=HOUR)
    queue.let_time_pass("batches", "created_at", HOUR)
    if is_validated:
        queue.step_batches()
    for paused in (True, True, False, False):
        client.post(f"/v1/batches/{batch.id}", json={"paused": paused})
        wait(queue, HOUR if paused else HOUR / 4)
        queue.step_batches()
        assert not spare.step()
    wait(queue, HOUR / 2)
    assert spare.step()


@pytest.mark.parametrize(("window", "spills"), [("24h", False), ("1h", True)])
def test_a_deadline_at_risk_spills_without_waiting(start, queue, spare, window, spills):
    ModelWorker(queue, MODEL, rate=10)  # At this rate, each line takes 100 seconds.
    start(numbered(40, max_tokens=1000), completion_window=window, fallback_after=HOUR)
    assert bool(spare.step()) == spills


@on_both_databases
@pytest.mark.parametrize("dying", [MODEL, SPARE])
def test_a_model_that_dies_strands_no_line(start, queue, own, spare, answered_by, dying):
    batch = start(numbered(20))
    dead, survivor = (own, spare) if dying == MODEL else (spare, own)
    queue.dispatcher.top_up()
    running = dead.claim(2)
    assert len(running) == 2
    dead.die()
    queue.dispatcher.top_up()
    queue.dispatcher.repair()
    dead.finish(running)
    assert survivor.drain() == 20
    assert answered_by(batch) == {survivor.model: 20}


@on_both_databases
@pytest.mark.parametrize("slow", [MODEL, SPARE])
def test_the_last_lines_do_not_wait_for_a_slow_model(start, queue, own, spare, answered_by, slow):
    batch = start(numbered(20))
    busy, idle = (own, spare) if slow == MODEL else (spare, own)
    assert idle.drain() == 20 - WINDOW
    for _ in range(WINDOW // SLOTS):
        stall(queue)
        assert idle.drain() == SLOTS
    assert busy.claim() == []
    assert answered_by(batch) == {idle.model: 20}


@on_both_databases
def test_a_line_that_a_fallback_model_fails_runs_on_its_own_model_and_spills_no_more(
    start, queue, own, spare, answered_by
):
    batch = start(numbered(20))
    spare.fail(failed := spare.take())
    assert len(failed) == WINDOW
    assert spare.drain() == 20 - 2 * WINDOW
    assert len(own.step()) == WINDOW
    queue.dispatcher.top_up()
    stall(queue)
    assert not spare.step()
    assert sorted(prompts(own.step())) == sorted(prompts(failed))
    assert answered_by(batch) == {MODEL: 2 * WINDOW, SPARE: 20 - 2 * WINDOW}


def test_a_line_fails_if_its_own_model_fails_it_too(start, batches, own, spare):
    batch = start(numbered(2 * WINDOW))
    for worker in (spare, own, own):
        worker.fail(worker.take())
    assert [len(lines) for lines in batches.files(batch)] == [0, 2 * WINDOW]


@on_both_databases
def test_a_model_that_keeps_failing_lines_is_skipped_until_it_answers_one(start, queue, own, spare):
    third = ModelWorker(queue, THIRD)
    start(numbered(60), fallback_models=[SPARE, THIRD], fallback_after=HOUR)
    wait(queue, HOUR)
    slow, failures = spare.take(1), 0
    while claims := spare.take():
        spare.fail(claims)
        failures += len(claims)
    assert failures == MAX_SPILL_FAILURES
    assert third.step()
    spare.finish(slow)
    assert spare.step()


def test_crashes_on_a_fallback_model_do_not_count_on_the_own_model(start, queue, own, spare):
    start(numbered(WINDOW + 1))
    for _ in range(2):
        (claim,) = spare.take()
        spare.claims.requeue([claim.attempt], has_crashed=True)
        queue.dispatcher.repair()
    assert not spare.step()
    assert [claim.crashes for claim in own.step() + own.step()] == [0] * (WINDOW + 1)


@on_both_databases
@pytest.mark.parametrize(("rate", "limit"), [(10, 400), (None, UNMEASURED_OVERDUE_SECONDS)])
def test_an_idle_model_takes_back_lines_that_run_too_long_on_a_fallback_model(
    start, queue, spare, answered_by, rate, limit
):
    own = ModelWorker(queue, MODEL, rate=rate)  # At rate 10, a line takes 200 seconds in a slot.
    batch = start(numbered(WINDOW + SLOTS, max_tokens=1000))
    running = spare.take()
    assert own.drain() == WINDOW
    run_for(queue, limit / 2)
    assert len(spare.claims.held()) == SLOTS
    run_for(queue, limit)
    assert not spare.claims.held()
    queue.dispatcher.top_up()
    stall(queue)
    assert not spare.step()
    again = own.take()
    assert [(claim.attempt.number, claim.crashes) for claim in again] == [(2, 0)] * SLOTS
    spare.finish(running)
    own.finish(again)
    assert answered_by(batch) == {MODEL: WINDOW + SLOTS}


@pytest.mark.parametrize(("waiting", "is_busy"), [(0, True), (1, False)])
def test_a_slow_fallback_model_keeps_its_lines_while_the_own_model_has_other_work(
    start, queue, own, spare, waiting, is_busy
):
    start(numbered(2 * WINDOW + waiting))
    spare.take()
    claims = own.claim()
    if not is_busy:
        own.finish(claims)
    run_for(queue, HOUR)
    assert len(spare.claims.held()) == WINDOW


def test_a_line_that_has_spilled_does_not_bring_in_the_next_model_early(start, queue, own, spare):
    third = ModelWorker(queue, THIRD)
    start(numbered(WINDOW), fallback_models=[SPARE, THIRD], fallback_after=HOUR)
    queue.dispatcher.top_up()
    wait(queue, HOUR)
    stall(queue)
    # The lines that have moved now wait for a model that has no room for them.
    set_paused(queue.database, queue.signals, SPARE, [Priority.LOW], paused=True)
    assert not third.step()


@pytest.mark.parametrize(("window", "spills"), [("none", False), ("48h", False), ("12h", True)])
def test_only_work_with_an_earlier_deadline_makes_a_batch_spill_early(
    start, queue, spare, window, spills
):
    ModelWorker(queue, MODEL, rate=1)  # The large batch takes 14 hours, and the small one takes 3.
    start(numbered(50, max_tokens=1000), completion_window=window, fallback_models=[])
    start(numbered(10, max_tokens=1000), completion_window="24h", fallback_after=HOUR)
    assert bool(spare.step()) == spills


@pytest.mark.stacks("embedded")
def test_rebalancing_does_not_read_batches_that_have_no_fallback(queue):
    with queue.database.read() as connection:
        query = RUNNABLE_WITH_FALLBACK.compile(connection, compile_kwargs={"literal_binds": True})
        plan = [row.detail for row in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}")]
    assert "SCAN batches USING INDEX batches_with_fallback" in plan


def test_a_line_stays_on_the_broker_until_another_model_may_and_can_start_it(
    start, client, queue, own, spare
):
    start(numbered(1), fallback_after=HOUR)
    queue.dispatcher.top_up()
    stall(queue)
    assert not spare.step()
    wait(queue, HOUR)
    for _ in range(SLOTS):
        client.submit(chat(model=SPARE), priority="low")
    queue.dispatcher.top_up()
    running = spare.claim()
    stall(queue)
    assert not spare.step()
    spare.finish(running)
    stall(queue)
    assert spare.drain() == 1


@on_both_databases
def test_a_spilled_line_returns_to_the_model_that_it_names(start, queue, spare, answered_by):
    named = [line(model, model=model) for model in (MODEL, SPARE, THIRD)]
    batch = start(named, model=None)
    queue.dispatcher.top_up()
    claims = spare.claim()
    assert len(claims) == 3
    spare.claims.requeue([claim.attempt for claim in claims], has_crashed=False)
    queue.dispatcher.repair()
    for worker in (ModelWorker(queue, MODEL), ModelWorker(queue, THIRD), spare):
        assert prompts(worker.step()) == [f"Say {worker.model}"]
    assert answered_by(batch) == {MODEL: 1, SPARE: 1, THIRD: 1}


@pytest.mark.parametrize("paused_model", [MODEL, SPARE])
def test_a_paused_queue_starts_no_line_and_the_other_model_runs_them_all(
    start, queue, own, spare, paused_model
):
    start(numbered(20))
    stopped, other = (own, spare) if paused_model == MODEL else (spare, own)
    queue.dispatcher.top_up()
    set_paused(queue.database, queue.signals, paused_model, [Priority.LOW], paused=True)
    assert not stopped.step()
    queue.dispatcher.repair()
    assert other.drain() == 20


def test_a_paused_batch_starts_no_line_on_any_model(start, client, queue, own, spare, answered_by):
    batch = start(numbered(20))
    queue.dispatcher.top_up()
    client.post(f"/v1/batches/{batch.id}", json={"paused": True})
    assert (own.drain(), spare.drain()) == (0, 0)
    queue.dispatcher.repair()
    client.post(f"/v1/batches/{batch.id}", json={"paused": False})
    assert spare.step()
    own.drain()
    spare.drain()
    assert answered_by(batch).total() == 20


@on_both_databases
@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_stopped_batch_ends_its_spilled_lines_too(
    start, batches, client, queue, own, spare, answered_by, status
):
    batch = start(numbered(20))
    spare.step(1)
    running = spare.claim(1)
    if status == "cancelled":
        client.post(f"/v1/batches/{batch.id}/cancel")
    else:
        queue.let_time_pass("batches", "expires_at due_at", 25 * HOUR)
    assert spare.claim() == []
    queue.step_batches()
    spare.finish(running)
    queue.dispatcher.repair()
    assert (batches.now(batch).status, answered_by(batch)) == (status, {SPARE: 1})
    assert queue.count_rows("feeds") == [0]


@on_both_databases
def test_identical_lines_run_once_and_name_the_model_that_answered(
    start, queue, spare, answered_by
):
    batch = start([line(n, "same", temperature=0) for n in range(10)], cache=True)
    runs = 0
    for _ in range(10):
        runs += len(spare.step())
        queue.dispatcher.repair()
    assert (runs, answered_by(batch)) == (1, {SPARE: 10})


def test_spilled_lines_get_only_their_tenants_share_of_the_fallback_model(start, queue, spare):
    start([line(n, "lines") for n in range(40)])
    for _ in range(40):
        queue.submit("other", body=chat("other", model=SPARE), priority="low")
    served = Counter(text for _ in range(5) for text in prompts(spare.step()))
    assert served == {"lines": 10, "other": 10}


@pytest.mark.parametrize(("limit", "spilled"), [(WINDOW, 0), (WINDOW + 1, 1)])
def test_the_own_model_has_the_first_use_of_max_running(start, queue, own, spare, limit, spilled):
    queue.tenants.change("default", max_running=limit)
    start(numbered(20))
    for _ in range(2):
        assert len(spare.step()) == spilled
        own.finish(claims := own.claim())
        assert len(claims) == WINDOW


@pytest.mark.parametrize(
    ("own_rate", "after", "seconds"),
    [(10, 0, 1000), (10, 2000, 2500), (10, 9000, 4000), (None, 0, 1333)],
)
def test_the_estimate_counts_each_model_from_when_it_joins(
    start, batches, queue, own_rate, after, seconds
):
    if own_rate:
        ModelWorker(queue, MODEL, rate=own_rate)
    ModelWorker(queue, SPARE, rate=30)
    batch = start(numbered(40, max_tokens=1000), fallback_after=after)
    estimate = batches.now(batch).estimated_finish_at
    assert estimate - batch.created_at == pytest.approx(seconds, abs=100)


@pytest.mark.stacks("redis")
def test_lines_that_move_while_others_end_are_each_counted_once(start, batches, queue, own, spare):
    batch, stopping = start(numbered(200)), threading.Event()

    def work(worker):
        while not stopping.is_set():
            worker.finish(worker.claim())

    with ThreadPoolExecutor() as pool:
        working = [pool.submit(work, worker) for worker in (own, spare)]
        try:
            while batches.now(batch).status != "completed" and not any(w.done() for w in working):
                queue.dispatcher.top_up()
                queue.dispatcher.repair()
        finally:
            stopping.set()
    assert [future.exception() for future in working] == [None, None]
    assert [len(lines) for lines in batches.files(batch)] == [200, 0]
