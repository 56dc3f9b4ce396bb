"""Moving a waiting batch to another model."""

import pytest

from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.catalog import ModelKind
from jobs.model.job import Tier
from jobs.queue.fleet import WorkerStatus
from tests.support.batch_paths import drain, lines_of
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, SPARE, echo

pytestmark = [pytest.mark.stacks("embedded", "redis"), pytest.mark.usefixtures("fresh_counts")]
embedded_only = pytest.mark.stacks("embedded", long=["redis"])


def test_a_move_takes_dispatched_and_requeued_lines_and_lets_running_ones_end(client, queue, start):
    batch, spare = start(numbered(20)), queue.add_worker(model=SPARE)
    old, (ending, requeued) = queue.take(2)
    queue.dispatcher.top_up()
    client.post(batch, json={"model": SPARE})
    queue.settle()
    assert old.claim(queue.pull_all()) == []
    old.finish([Outcome(ending.attempt, echo(ending.body))])
    assert drain(queue, spare, model=SPARE) == 18
    old.requeue([requeued.attempt], has_crashed=True)
    queue.settle()
    assert drain(queue, spare, model=SPARE) == 1
    assert client.get(batch).json()["request_counts"] == {"total": 20, "completed": 20, "failed": 0}


@embedded_only
def test_a_batch_moves_only_to_a_model_that_can_run_it(client, queue, batches):
    queue.fleet.heartbeat("worker_1", WorkerStatus(SPARE, 1, kind=ModelKind.EMBEDDER), 600)
    batch = f"/v1/batches/{batches.create(numbered(1), model=MODEL).id}"
    assert "still being validated" in client.post(batch, json={"model": MODEL}).text
    queue.step_batches()
    assert "cannot answer /v1/chat/completions" in client.post(batch, json={"model": SPARE}).text
    assert client.get(batch).json()["model"] == MODEL


@embedded_only
def test_a_moved_batch_keeps_its_fallback_and_a_spilled_line_follows_it(client, queue, start):
    spare, third = queue.add_worker(model=SPARE), queue.add_worker(model="third")
    batch = start(numbered(30, model=MODEL), fallback_models=[SPARE], fallback_after=0)
    queue.dispatcher.top_up()
    spilled = spare.claim(queue.broker.pull(Queue(SPARE, Tier.LOW), 1))
    client.post(batch, json={"model": "third"})
    queue.settle()
    assert drain(queue, spare, model=SPARE, limit=5) >= 5
    spare.finish(
        [Outcome(c.attempt, error={"code": "worker_error", "message": "No."}) for c in spilled]
    )
    queue.fleet.leave(spare.worker_id)
    queue.settle()
    drain(queue, third, model="third")
    assert client.get(batch).json()["request_counts"]["completed"] == 30


@embedded_only
def test_the_latest_move_takes_the_lines_that_were_leaving_a_fallback_model(client, queue, start):
    workers = {model: queue.add_worker(model=model) for model in (MODEL, SPARE, "third", "fourth")}
    batch = start(numbered(20, model=MODEL), fallback_models=[SPARE], fallback_after=3600)
    client.post(batch, json={"model": SPARE})
    queue.settle()
    for model in ("third", "fourth"):
        client.post(batch, json={"model": model})
    queue.settle()
    assert drain(queue, workers["fourth"], model="fourth") == 20


@embedded_only
def test_a_duplicate_line_waits_only_for_its_own_model_and_moves_with_its_batch(
    client, queue, start
):
    own, _ = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    lines = [line(name, "Same", model=SPARE) for name in "ab"] + [line("c", "Same", model=MODEL)]
    batch = start(lines, cache=True)
    assert drain(queue, own) == 1
    assert [job["status"] for job in lines_of(client, batch)] == ["queued", "queued", "completed"]
    queue.fleet.announce("third")
    client.post(batch, json={"model": "third"})
    queue.settle()
    assert [job["model"] for job in lines_of(client, batch)] == ["third", "third", MODEL]
