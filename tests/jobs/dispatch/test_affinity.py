"""Which of two workers gets a job. The one without the prefix always looks first."""

import pytest

from gpu_worker import intake
from gpu_worker.runtime.base import Capacity
from jobs.messaging.signals import Published
from tests.support.client import chat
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
    """The second has run DOCUMENT, and both have seen the queues empty since."""
    pair = []
    for claims in (queue.add_worker(SLOTS), queue.add_worker(SLOTS)):
        pair.append(intake.Intake(queue.broker, claims, MODEL, clock))
        queue.signals.listen(Published, pair[-1].on_published)
    ask(queue)
    assert counts(pair[::-1]) == [1, 0]
    return pair


def ask(queue, text=DOCUMENT, **options):
    queue.submit(body=chat(text, max_tokens=4), **options)
    queue.dispatcher.top_up()


def counts(intakes):
    return [len(each.take(Capacity(SLOTS))) for each in intakes]


def test_a_job_goes_to_the_worker_that_holds_its_prefix_and_runs_once(queue, intakes, clock):
    ask(queue, f"{DOCUMENT} Why?")
    waits = [each.seconds_until_due(Capacity(SLOTS)) for each in intakes]
    assert waits == pytest.approx([intake.HEAD_START_SECONDS, 0])
    assert counts(intakes) == [0, 1]
    clock.advance(intake.HEAD_START_SECONDS + 1e-6)
    assert counts(intakes) == [0, 0]
    assert queue.broker.depth(NORMAL) == 0


def test_another_worker_takes_what_the_holder_leaves(queue, intakes, clock):
    ask(queue)
    clock.advance(intake.HEAD_START_SECONDS + 1e-6)
    assert counts(intakes) == [1, 0]


@pytest.mark.parametrize(
    "options", [{"text": "other " * 300}, {"tenant": "other"}, {"priority": "high"}], ids=min
)
def test_another_prefix_another_tenant_and_urgent_work_wait_for_nobody(queue, intakes, options):
    ask(queue, **options)
    assert counts(intakes) == [1, 0]


def test_a_job_is_not_assigned_past_one_that_waits(queue, intakes):
    ask(queue, "short")
    ask(queue)
    assert len(intakes[1].take(Capacity(1))) == 1
    assert [claim.body for claim in intakes[0].take(Capacity(1))] == [chat(DOCUMENT, max_tokens=4)]


def test_a_job_that_goes_out_beside_a_held_prefix_waits_for_nobody(queue, intakes):
    queue.submit(body=chat("short", max_tokens=4), tenant="other")
    ask(queue)
    assert counts(intakes) == [2, 0]


def test_the_holder_takes_no_more_than_it_has_room_for(queue, intakes, clock):
    for _ in range(3):  # long answers, so each is a message of its own
        queue.submit(body=chat(DOCUMENT, max_tokens=4000))
    queue.dispatcher.top_up()
    assert counts(intakes[:1]) == [0]
    assert len(intakes[1].take(Capacity(1))) == 1
    clock.advance(intake.HEAD_START_SECONDS + 1e-6)
    assert counts(intakes) == [2, 0]


def test_a_stream_of_one_prefix_spreads(queue, intakes):
    taken = []
    for _ in range(16):
        ask(queue)
        taken.append(counts(intakes))
    assert taken == [[0, 1]] * 15 + [[1, 0]]
