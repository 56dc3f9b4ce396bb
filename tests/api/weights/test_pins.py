"""A pinned batch runs only on the weights that began it."""

import pytest

from jobs.dispatch import moving
from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.model.weights import ServedWeights
from jobs.queue.fleet import WorkerStatus
from tests.support.batch_paths import (
    answered_by,
    drain,
    lines_for_both,
    lines_of,
    reason_of,
    replace_worker,
)
from tests.support.batches import CHAT, line, numbered
from tests.support.queue import MODEL, SPARE, echo

pytestmark = [pytest.mark.stacks("embedded", "redis"), pytest.mark.usefixtures("fresh_counts")]
embedded_only = pytest.mark.stacks("embedded", long=["redis"])


def unload(queue, worker, cache_tag, **state):
    weights = ServedWeights(fingerprint=f"fp_{cache_tag}")
    status = WorkerStatus(MODEL, 0, cache_tag, weights=weights, **state)
    queue.fleet.heartbeat(worker.worker_id, status, 600)


@pytest.mark.parametrize("is_pinned_at_once", [True, False])
def test_a_pinned_batch_waits_for_its_weights_and_says_so(client, queue, start, is_pinned_at_once):
    batch, old = start(numbered(6), pin_weights=is_pinned_at_once), queue.add_worker()
    drain(queue, old, limit=2)
    assert client.post(batch, json={"pin_weights": True}).json()["pin_weights"]
    new, later = replace_worker(queue, old, "2"), start(numbered(3))
    assert drain(queue, new) == 3
    assert client.get(later).json()["status"] == "completed"
    reason = client.get(batch).json()["wait_reason"]
    assert reason["code"] == "pinned"
    assert "pinned to the weights fp_1, and tiny is now fp_2" in reason["message"]
    assert lines_of(client, batch)[-1]["wait_reason"] == reason
    assert drain(queue, replace_worker(queue, new, "1")) == 4
    assert answered_by(client, batch) == [(MODEL, "fp_1")]


def test_other_weights_cannot_claim_a_pinned_line_that_is_on_the_broker(queue, start):
    start(numbered(1), pin_weights=True)
    own = queue.add_worker()
    queue.dispatcher.top_up()
    job_ids = queue.pull_all()
    assert queue.add_worker(cache_tag="2").claim(job_ids) == []
    assert len(own.claim(job_ids)) == 1


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_a_pinned_batch_does_not_hold_up_workers_with_other_weights(client, queue, start):
    pinned, old = start(numbered(9), pin_weights=True), queue.add_worker()
    drain(queue, old, limit=1)
    other, new = start(numbered(5)), queue.add_worker(cache_tag="2")
    assert drain(queue, new) == 5
    assert answered_by(client, other) == [(MODEL, "fp_2")]
    assert drain(queue, old, pin="fp_1") == 8
    assert answered_by(client, pinned) == [(MODEL, "fp_1")]


@embedded_only
def test_unpinning_frees_the_lines_that_were_sent_to_the_old_weights(client, queue, start):
    batch, old = start(numbered(5), pin_weights=True), queue.add_worker()
    drain(queue, old, limit=1)
    new = queue.add_worker(cache_tag="2")
    queue.dispatcher.top_up()
    assert queue.broker.depth(Queue(MODEL, Tier.LOW, "fp_1"))
    client.post(batch, json={"pin_weights": False})
    assert drain(queue, new) == 4


def test_weights_that_answered_nothing_do_not_hold_the_pin(client, queue, start):
    batch, dead = start(numbered(3), pin_weights=True), queue.add_worker()
    queue.dispatcher.top_up()
    assert dead.claim(queue.pull_all())
    assert drain(queue, replace_worker(queue, dead, "2")) == 3
    assert answered_by(client, batch) == [(MODEL, "fp_2")]


def test_the_cache_gives_a_pinned_batch_only_answers_from_its_weights(client, queue, start):
    new = queue.add_worker(cache_tag="2")
    start([line("a", "Same")], cache=True)
    drain(queue, new)
    old = queue.add_worker()
    batch = start([line("b", "Other"), line("c", "Same")], cache=True, pin_weights=True)
    assert drain(queue, old, pin="fp_1") == 2
    assert answered_by(client, batch) == [(MODEL, "fp_1")]
    copied = start([line("d", "Other")], cache=True)
    queue.dispatcher.top_up()
    assert answered_by(client, copied) == [(MODEL, "fp_1")]
    assert lines_of(client, copied)[0]["fingerprint"] == "fp_1"


@embedded_only
def test_a_batch_cannot_be_pinned_and_fall_back(client, queue, start):
    queue.fleet.announce(SPARE)
    batch = start(numbered(1), fallback_models=[SPARE])
    both = {"pin_weights": True, "fallback_models": [SPARE], "endpoint": CHAT}
    both["input_file_id"] = client.get(batch).json()["input_file_id"]
    for response in (
        client.post(batch, json={"pin_weights": True}),
        client.post("/v1/batches", json=both),
    ):
        assert (response.status_code, response.json()["error"]["param"]) == (400, "pin_weights")


@embedded_only
def test_a_batch_can_move_back_and_a_moved_batch_keeps_its_pin(client, queue, start):
    batch, own = start(numbered(5), pin_weights=True), queue.add_worker()
    spare = queue.add_worker(model=SPARE, cache_tag="2")
    drain(queue, own, limit=1)
    client.post(batch, json={"model": SPARE})
    queue.settle()
    assert (drain(queue, spare, model=SPARE), reason_of(client, batch)) == (0, "pinned")
    client.post(batch, json={"model": MODEL})
    queue.settle()
    assert drain(queue, own) == 4


@embedded_only
def test_a_pin_follows_the_weights_that_began_a_batch_through_a_move_and_back(client, queue, start):
    batch, own = start(numbered(8), pin_weights=True), queue.add_worker()
    spare = queue.add_worker(model=SPARE, cache_tag="2")
    for model, worker, expected in ((SPARE, spare, 2), (MODEL, own, 0)):
        queue.settle()
        client.post(batch, json={"model": model})
        queue.settle()
        assert drain(queue, worker, model=model, limit=2) == expected
    assert reason_of(client, batch) == "pinned"
    client.post(f"{batch}/cancel")
    queue.step_batches()
    retry = client.post(f"{batch}/retry").json()
    queue.step_batches()
    assert (drain(queue, own), reason_of(client, f"/v1/batches/{retry['id']}")) == (0, "pinned")


@embedded_only
@pytest.mark.parametrize("target", [MODEL, "third"])
@pytest.mark.parametrize("is_by_retirement", [False, True])
def test_lines_that_a_move_has_not_reached_keep_the_pin_in_a_second_move(
    client, queue, start, monkeypatch, target, is_by_retirement
):
    monkeypatch.setattr(moving, "JOBS_AT_ONCE", 2)
    monkeypatch.setattr(moving, "SLICE_SECONDS", -1)  # Each repair then moves one group.
    workers = {m: queue.add_worker(model=m, cache_tag=m) for m in (MODEL, SPARE, "third")}
    batch = start(numbered(20, model=MODEL), pin_weights=True)
    client.post(batch, json={"model": SPARE})
    queue.dispatcher.repair()
    assert drain(queue, workers[SPARE], model=SPARE, limit=1) == 1
    if is_by_retirement:
        client.delete(f"/v1/models/{SPARE}?move_to={target}").raise_for_status()
    else:
        client.post(batch, json={"model": target}).raise_for_status()
    for _ in range(20):
        queue.dispatcher.repair()
        assert drain(queue, workers[target], model=target) == 0
    assert answered_by(client, batch) == [(SPARE, f"fp_{SPARE}")]
    assert f"pinned to the weights fp_{SPARE}, and" in client.get(batch).text


@embedded_only
def test_a_line_that_finishes_where_it_ran_brings_no_pin_to_a_move(client, queue, start):
    spare = queue.add_worker(model=SPARE, cache_tag="2")
    batch = start([line("last", model=MODEL), *numbered(4, model=SPARE)], pin_weights=True)
    drain(queue, spare, model=SPARE, limit=1)
    own, (running,) = queue.take(1)
    client.post(batch, json={"model": SPARE}).raise_for_status()
    queue.settle()
    own.finish([Outcome(running.attempt, echo(running.body))])
    assert drain(queue, spare, model=SPARE) == 3


def test_a_late_pin_goes_to_the_weights_that_are_running_the_batch(client, queue, start):
    batch = start(numbered(8))
    old, (running,) = queue.take(1)
    queue.add_worker(cache_tag="2")
    client.post(batch, json={"pin_weights": True})
    queue.settle()
    old.finish([Outcome(running.attempt, echo(running.body))])
    assert drain(queue, old, pin="fp_1") == 7


@pytest.mark.parametrize("successor", [SPARE, "third"])
def test_lines_for_one_of_several_models_keep_their_pin_through_a_retirement(
    client, queue, start, successor
):
    workers = {m: queue.add_worker(model=m, cache_tag=m) for m in (MODEL, SPARE, "third")}
    batch = start(lines_for_both(10), pin_weights=True)
    for model in (MODEL, SPARE):
        drain(queue, workers[model], model=model, limit=1)
    retired = client.delete(f"/v1/models/{MODEL}", params={"move_to": successor})
    assert retired.json()["pinned_batches"] == 1
    queue.settle()
    assert drain(queue, workers[successor], model=successor) == 0
    assert reason_of(client, batch) == "pinned"
    # Once unpinned, the batch can be pinned again to the weights that it now runs on.
    for is_pinned in (False, True):
        client.post(batch, json={"pin_weights": is_pinned})
    for model in (SPARE, "third"):
        drain(queue, workers[model], model=model)
    assert client.get(batch).json()["request_counts"]["completed"] == 20


@embedded_only
def test_the_cache_gives_a_pinned_batch_no_answer_from_weights_on_standby(client, queue, start):
    other = queue.add_worker(cache_tag="2")
    start([line("a", "Same")], cache=True)
    drain(queue, other)
    unload(queue, other, "2", is_standby=True)
    own, batch = queue.add_worker(), start([line("b", "Same")], cache=True, pin_weights=True)
    assert drain(queue, own) == 1
    assert answered_by(client, batch) == [(MODEL, "fp_1")]


@embedded_only
@pytest.mark.parametrize(
    ("state", "reason"),
    [({"unready_reason": "No file"}, "pinned"), ({"is_standby": True}, "not_loaded")],
)
def test_a_batch_whose_weights_are_not_ready_beside_others_says_so(
    client, queue, start, state, reason
):
    batch, old = start(numbered(5), pin_weights=True), queue.add_worker()
    drain(queue, old, limit=1)
    unload(queue, old, "1", **state)
    assert drain(queue, queue.add_worker(cache_tag="2")) == 0
    assert reason_of(client, batch) == reason
