"""Tests of prefix affinity: when a job is assigned to the worker that has its prefix cached."""

import pytest

from gpu_worker import intake
from gpu_worker.runtime.base import Capacity
from jobs.messaging.signals import Published
from tests.support.api_client import chat
from tests.support.clock import ManualClock
from tests.support.queue import MODEL, NORMAL

SLOTS = 64
DOCUMENT = "document " * 200


@pytest.fixture
def clock():
    (clock := ManualClock()).stop()
    return clock


@pytest.fixture
def intakes(queue, clock):
    """Return two workers' intakes. The second has claimed a DOCUMENT job, and so has its prefix."""
    pair = []
    for claims in (queue.add_worker(SLOTS), queue.add_worker(SLOTS)):
        pair.append(intake.Intake(queue.broker, claims, MODEL, clock))
        queue.signals.listen(Published, pair[-1].on_published)
    submit_and_dispatch(queue)
    assert claim_counts(pair[::-1]) == [1, 0]
    return pair


def submit_and_dispatch(queue, text=DOCUMENT, **options):
    queue.submit(body=chat(text, max_tokens=4), **options)
    queue.dispatcher.top_up()


def claim_counts(intakes):
    """Let each worker poll once, in order, and return how many jobs each has claimed."""
    return [len(each.take(Capacity(SLOTS))) for each in intakes]


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_a_job_goes_to_the_worker_that_holds_its_prefix_and_runs_once(queue, intakes, clock):
    submit_and_dispatch(queue, f"{DOCUMENT} Why?")
    waits = [each.seconds_until_due(Capacity(SLOTS)) for each in intakes]
    assert waits == pytest.approx([intake.HEAD_START_SECONDS, 0])
    assert claim_counts(intakes) == [0, 1]
    clock.advance(intake.HEAD_START_SECONDS + 1e-6)
    assert claim_counts(intakes) == [0, 0]
    assert queue.broker.depth(NORMAL) == 0


def test_another_worker_takes_an_assigned_job_after_the_head_start(queue, intakes, clock):
    submit_and_dispatch(queue)
    clock.advance(intake.HEAD_START_SECONDS + 1e-6)
    assert claim_counts(intakes) == [1, 0]


@pytest.mark.parametrize(
    "options", [{"text": "other " * 300}, {"tenant": "other"}, {"priority": "high"}], ids=min
)
def test_a_job_with_another_prefix_another_tenant_or_high_priority_is_not_assigned(
    queue, intakes, options
):
    submit_and_dispatch(queue, **options)
    assert claim_counts(intakes) == [1, 0]


def test_affinity_does_not_let_a_job_overtake_a_job_on_the_broker(queue, intakes):
    submit_and_dispatch(queue, "short")
    submit_and_dispatch(queue)
    assert len(intakes[1].take(Capacity(1))) == 1
    assert [claim.body for claim in intakes[0].take(Capacity(1))] == [chat(DOCUMENT, max_tokens=4)]


def test_no_job_is_assigned_if_another_in_the_same_round_has_no_cached_prefix(queue, intakes):
    queue.submit(body=chat("short", max_tokens=4), tenant="other")
    submit_and_dispatch(queue)
    assert claim_counts(intakes) == [2, 0]


def test_an_assigned_worker_takes_no_more_jobs_than_it_has_free_slots(queue, intakes, clock):
    # The jobs ask for long answers, so the dispatcher does not group them in one message.
    for _ in range(3):
        queue.submit(body=chat(DOCUMENT, max_tokens=4000))
    queue.dispatcher.top_up()
    assert claim_counts(intakes[:1]) == [0]
    assert len(intakes[1].take(Capacity(1))) == 1
    clock.advance(intake.HEAD_START_SECONDS + 1e-6)
    assert claim_counts(intakes) == [2, 0]


def test_many_jobs_with_one_prefix_spill_over_to_another_worker(queue, intakes):
    taken = []
    for _ in range(16):
        submit_and_dispatch(queue)
        taken.append(claim_counts(intakes))
    assert taken == [[0, 1]] * 15 + [[1, 0]]
