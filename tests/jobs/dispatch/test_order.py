"""Tests of dispatch order: prefix grouping, deadlines, tenant shares, quotas and fallback."""

import logging
import random
from collections import Counter

import pytest
import sqlalchemy as sa

from jobs.dispatch import repair
from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.policies.order import Order
from tests.support.api_client import chat
from tests.support.queue import MODEL, NORMAL, SPARE, prompts

pytestmark = [
    pytest.mark.stacks("embedded", "redis"),
    pytest.mark.usefixtures("fresh_counts"),
]


def take_all(queue, worker, tier=Tier.NORMAL):
    queue.dispatcher.top_up()
    return worker.claim(queue.broker.pull(Queue(MODEL, tier), 1000))


@pytest.fixture
def within_a_millisecond(queue):
    """Stop SQLite's clock, as if all of the test ran within one of its ticks."""
    if queue.database.file:
        with queue.database.read() as connection:
            day = connection.scalar(sa.select(sa.func.julianday("now")))

        @sa.event.listens_for(connection.engine, "checkout")
        def stop_clock(sqlite_connection, *_):
            sqlite_connection.create_function("julianday", 1, lambda _: day)


@pytest.mark.usefixtures("within_a_millisecond")
def test_shuffled_jobs_with_one_prefix_share_a_message(queue):
    texts = [f"{'system ' * 80}{letter * 1500}{n}" for letter in "abcd" for n in range(5)]
    random.Random(0).shuffle(texts)
    for text in texts:
        queue.submit(body=chat(text, max_tokens=4))
    letters = [text[-2] for text in prompts(queue.drain(queue.add_worker(slots=8)))]
    assert letters == [letter for letter in dict.fromkeys(t[-2] for t in texts) for _ in range(5)]


@pytest.mark.usefixtures("within_a_millisecond")
def test_batches_and_jobs_keep_their_order_of_arrival(queue):
    for text in ("first job", "second job"):
        queue.add_batch(1)
        queue.submit(body=chat(text), priority="low")
    claims = queue.drain(queue.add_worker(slots=1), Tier.LOW)
    assert prompts(claims)[1::2] == ["first job", "second job"]


def test_jobs_that_all_share_a_system_prompt_keep_their_order(queue):
    texts = [f"{'system ' * 80}{letter * 500}" for letter in "abcdefghijkl"]
    for text in texts:
        queue.submit(body=chat(text))
    assert prompts(queue.drain(queue.add_worker())) == texts


def test_shortest_first_does_not_starve_a_long_job(queue):
    queue.order = Order.SHORTEST
    queue.submit(body=chat("old and long", max_tokens=3000))
    queue.let_time_pass("jobs", "place", 400)
    for text, limit in (("long", 3000), ("short", 10), ("middling", 1000)):
        queue.submit(body=chat(text, max_tokens=limit))
    assert prompts(queue.drain(queue.add_worker())) == ["old and long", "short", "middling", "long"]


def test_only_a_deadline_that_is_at_risk_goes_first(queue):
    for _ in range(10):  # Each of these jobs takes about 100 seconds.
        queue.submit(body=chat("patient", max_tokens=1000))
    for seconds in (86_400, 900, 600):
        queue.submit(body=chat(str(seconds)), expires_in=seconds)
    order = prompts(queue.drain(queue.add_worker(slots=1, rate=10)))
    assert order == ["600", "900", *["patient"] * 10, "86400"]


def test_a_deadline_does_not_take_another_tenants_share(queue):
    for _ in range(4):
        queue.submit("hasty", expires_in=50)
        queue.submit("calm")
    assert [c.tenant for c in queue.drain(queue.add_worker(slots=1))] == ["calm", "hasty"] * 4


def test_a_tenants_few_jobs_do_not_wait_for_anothers_many(queue):
    for _ in range(40):
        queue.submit("many")
    queue.drain(worker := queue.add_worker(slots=1), limit=5)
    for _ in range(3):
        queue.submit("few")
    assert Counter(claim.tenant for claim in queue.drain(worker, limit=11))["few"] == 3


def test_weights_apply_to_used_tokens_and_not_to_requested_tokens(queue):
    queue.tenants.change("heavy", weight=3)
    for _ in range(50):
        queue.submit("heavy", body=chat(max_tokens=4000))
        queue.submit("light", body=chat(max_tokens=2))
    queue.drain(worker := queue.add_worker(slots=1), limit=8)
    later = Counter(claim.tenant for claim in queue.drain(worker, limit=48))
    assert later["heavy"] == pytest.approx(36, abs=1)


def test_max_running_holds_across_workers_and_priorities_and_delays_no_other_tenant(queue):
    queue.tenants.change("capped", max_running=2)
    for tenant in ("capped", "free") * 4:
        queue.submit(tenant)
    first, second = queue.add_worker(slots=32), queue.add_worker(slots=32)
    claims = take_all(queue, first)
    assert Counter(claim.tenant for claim in claims) == {"capped": 2, "free": 4}
    queue.submit("capped", priority="high")
    assert take_all(queue, second) == take_all(queue, second, Tier.HIGH) == []
    first.finish([Outcome(next(c for c in claims if c.tenant == "capped").attempt, {})])
    assert (len(take_all(queue, second, Tier.HIGH)), take_all(queue, second)) == (1, [])


def test_reserved_slots_are_lent_until_their_tenant_wants_them(queue):
    queue.tenants.change("owner", reserved_slots=2)
    for _ in range(20):
        queue.submit("borrower")
    worker = queue.add_worker(slots=4)
    assert len(take_all(queue, worker)) == 4
    for _ in range(8):
        queue.submit("owner", priority="low")
    reserved = take_all(queue, worker, Tier.RESERVED)
    assert [(claim.tenant, claim.tier) for claim in reserved] == [("owner", Tier.RESERVED)] * 2
    assert take_all(queue, worker, Tier.RESERVED) == []
    worker.finish([Outcome(reserved[0].attempt, {})])
    assert len(take_all(queue, worker, Tier.RESERVED)) == 1


def test_too_many_reservations_give_one_warning_and_stall_nobody(queue, caplog):
    queue.tenants.change("owner", reserved_slots=100)
    queue.submit()
    with caplog.at_level(logging.WARNING):
        assert len(queue.drain(queue.add_worker(slots=4))) == 1
    assert caplog.messages == ["100 slots are reserved, and the workers of tiny have 4"]


def test_a_job_falls_back_once_it_has_waited_and_its_old_message_is_void(queue):
    job_id = queue.submit(fallback_models=[SPARE], fallback_after=100)
    slow, spare = queue.add_worker(), queue.add_worker(model=SPARE)
    queue.dispatcher.repair()
    assert queue.drain(spare, model=SPARE) == []
    queue.let_time_pass("jobs", "fallback_at", 100)
    queue.dispatcher.repair()
    assert slow.claim(queue.broker.pull(NORMAL, 9)) == []
    assert len(queue.drain(spare, model=SPARE)) == 1
    assert (queue.job(job_id).model, queue.job(job_id).status) == (SPARE, "completed")


def test_a_job_does_not_fall_back_to_a_model_with_no_worker(queue):
    job_id = queue.submit(fallback_models=[SPARE], fallback_after=0)
    queue.dispatcher.repair()
    assert queue.job(job_id).model == MODEL
    queue.add_worker(model=SPARE)
    queue.let_time_pass("jobs", "fallback_at", repair.RECHECK_SECONDS)
    queue.dispatcher.repair()
    assert queue.job(job_id).model == SPARE


def test_running_time_does_not_count_towards_fallback_after(queue):
    job_id = queue.submit(fallback_models=[SPARE], fallback_after=100)
    worker, _ = queue.add_worker(), queue.add_worker(model=SPARE)
    (claim,) = worker.claim([job_id])
    queue.let_time_pass("jobs", "fallback_at started_at", 1000)
    worker.requeue([claim.attempt], has_crashed=False)
    queue.dispatcher.repair()
    assert queue.job(job_id).model == MODEL


def test_max_running_favours_high_priority_across_models_but_does_not_starve_low(queue):
    queue.tenants.change("default", max_running=1)
    workers = {model: queue.add_worker(model=model) for model in (MODEL, SPARE)}
    queue.submit(body=chat(model=SPARE), priority="low")
    for _ in range(30):
        queue.submit(priority="high")
    order = []
    while len(order) < 31:
        for model, tier in ((MODEL, Tier.HIGH), (SPARE, Tier.LOW)):
            order += [claim.tier for claim in queue.drain(workers[model], tier, model, limit=1)]
    assert 5 < order.index(Tier.LOW) < 25


def test_jobs_for_a_model_with_no_worker_neither_use_up_max_running_nor_exceed_it_later(queue):
    queue.tenants.change("default", max_running=1)
    queue.submit(body=chat(model=SPARE))
    gone = queue.add_worker(model=SPARE)
    queue.dispatcher.top_up()
    queue.fleet.leave(gone.worker_id)
    queue.submit()
    assert len(take_all(queue, queue.add_worker())) == 1
    (job_id,) = queue.broker.pull(Queue(SPARE, Tier.NORMAL), 9)
    assert queue.add_worker(model=SPARE).claim([job_id]) == []
