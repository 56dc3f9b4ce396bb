"""The retry of a pinned batch is pinned to the same weights."""

import pytest

from tests.support.batch_paths import (
    cancel_and_retry,
    drain,
    lines_for_both,
    lines_of,
    reason_of,
    replace_worker,
)
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, SPARE

pytestmark = [
    pytest.mark.stacks("embedded", long=["redis"]),
    pytest.mark.usefixtures("fresh_counts"),
]


def test_the_retry_of_a_pinned_batch_keeps_its_weights(client, queue, start):
    batch, old = start(numbered(3), pin_weights=True), queue.add_worker()
    drain(queue, old, limit=1)
    client.post(f"{batch}/cancel")
    queue.step_batches()
    retry = client.post(f"{batch}/retry").json()
    assert client.get(batch).json()["retried_by"] == retry["id"]
    queue.step_batches()
    assert drain(queue, replace_worker(queue, old, "2")) == 0
    assert reason_of(client, f"/v1/batches/{retry['id']}") == "pinned"


def test_the_retry_of_a_batch_for_several_models_keeps_each_models_own_pin(client, queue, start):
    old, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    batch = start(lines_for_both(3), pin_weights=True)
    drain(queue, old, limit=1)
    new = replace_worker(queue, old, "3")
    retry = cancel_and_retry(client, queue, batch)
    assert (drain(queue, spare, model=SPARE), drain(queue, new)) == (3, 0)
    assert "weights fp_1, and tiny is now fp_3" in client.get(retry).text


def test_a_retry_is_not_pinned_to_the_weights_of_a_model_that_has_no_lines_left(
    client, queue, start
):
    own, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    batch = start(lines_for_both(3), pin_weights=True)
    assert drain(queue, own) == 3
    cancel_and_retry(client, queue, cancel_and_retry(client, queue, batch))
    assert drain(queue, spare, model=SPARE) == 3


def test_a_retry_keeps_its_pin_when_the_original_is_erased(client, queue, start):
    batch, old = start(numbered(5), pin_weights=True), queue.add_worker()
    drain(queue, old, limit=1)
    retry = cancel_and_retry(client, queue, batch)
    queue.let_time_pass("batches", "finished_at", 10**6)
    queue.erase_expired()
    assert client.get(batch).status_code == 404
    assert drain(queue, replace_worker(queue, old, "2")) == 0
    assert reason_of(client, retry) == "pinned"


def test_the_admin_learns_of_a_pinned_retry_that_a_move_leaves_waiting(client, queue, start):
    batch, own = start(numbered(5, model=MODEL), pin_weights=True), queue.add_worker()
    queue.add_worker(model=SPARE, cache_tag="2")
    drain(queue, own, limit=1)
    cancel_and_retry(client, queue, batch)
    assert client.delete(f"/v1/models/{MODEL}?move_to={SPARE}").json()["pinned_batches"] == 1


def test_a_retry_keeps_the_pins_of_lines_that_had_yet_to_move(client, queue, start):
    workers = {m: queue.add_worker(model=m, cache_tag=m) for m in (MODEL, SPARE)}
    batch = start(lines_for_both(3), pin_weights=True)
    for model, worker in workers.items():
        drain(queue, worker, model=model, limit=1)
    client.post(batch, json={"model": SPARE}).raise_for_status()
    retry = cancel_and_retry(client, queue, batch)
    assert (drain(queue, workers[SPARE], model=SPARE), reason_of(client, retry)) == (0, "pinned")


def test_a_retry_keeps_the_successors_weights_when_the_retired_model_is_back(client, queue, start):
    successor = queue.add_worker(model="third", cache_tag="3")
    for model in (MODEL, SPARE):
        queue.fleet.announce(model)
    batch = start(lines_for_both(3), pin_weights=True)
    client.delete(f"/v1/models/{MODEL}?move_to=third").raise_for_status()
    queue.settle()
    assert drain(queue, successor, model="third", limit=1) == 1
    returned = queue.add_worker()
    retry = cancel_and_retry(client, queue, batch)
    assert drain(queue, returned) == 0
    assert lines_of(client, retry)[0]["wait_reason"]["code"] == "pinned"


def test_a_second_retry_keeps_the_pin_of_lines_that_the_first_refused(client, queue, start):
    own, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    batch = start(lines_for_both(3), pin_weights=True)
    drain(queue, own, limit=1)
    drain(queue, spare, model=SPARE, limit=1)
    client.delete(f"/v1/models/{MODEL}?cancel=true").raise_for_status()
    retry = cancel_and_retry(client, queue, batch)
    other = replace_worker(queue, own, "2")
    cancel_and_retry(client, queue, retry)
    assert (drain(queue, other), drain(queue, spare, model=SPARE)) == (0, 2)


@pytest.mark.parametrize("is_by_retirement", [False, True])
def test_answers_from_before_the_pin_do_not_hold_up_a_retry(client, queue, start, is_by_retirement):
    own, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    batch = start(numbered(6, model=MODEL))
    drain(queue, own, limit=1)
    if is_by_retirement:
        client.delete(f"/v1/models/{MODEL}?move_to={SPARE}").raise_for_status()
    else:
        client.post(batch, json={"model": SPARE}).raise_for_status()
    queue.settle()
    client.post(batch, json={"pin_weights": True}).raise_for_status()
    assert drain(queue, spare, model=SPARE, limit=1) == 1
    cancel_and_retry(client, queue, batch)
    queue.settle()
    assert drain(queue, spare, model=SPARE) == 4


def test_lines_that_no_weights_have_begun_follow_a_new_default_model(client, queue, start):
    own = queue.add_worker()
    queue.fleet.announce(SPARE)
    batch = start([*numbered(3), line("named", model=SPARE)], pin_weights=True)
    queue.fleet.leave(own.worker_id)
    spare = queue.add_worker(model=SPARE, cache_tag="2")
    cancel_and_retry(client, queue, batch)
    assert drain(queue, spare, model=SPARE) == 4


def test_a_route_that_has_taken_a_models_name_gets_no_pinned_lines(client, queue, start):
    workers = {m: queue.add_worker(model=m, cache_tag=m) for m in (MODEL, SPARE, "third")}
    batch = start(lines_for_both(3), pin_weights=True)
    drain(queue, workers[MODEL], limit=1)
    client.post("/v1/routes", json={"name": MODEL, "shares": {"third": 1}}).raise_for_status()
    cancel_and_retry(client, queue, batch)
    counts = {model: drain(queue, worker, model=model) for model, worker in workers.items()}
    assert counts == {MODEL: 2, SPARE: 3, "third": 0}


@pytest.mark.parametrize("is_retired", [False, True])
def test_a_new_default_model_gets_no_pinned_lines(client, queue, start, is_retired):
    own = queue.add_worker()
    queue.fleet.announce(SPARE)
    batch = start([*numbered(3), line("named", model=SPARE)], pin_weights=True)
    drain(queue, own, limit=1)
    queue.fleet.leave(own.worker_id)
    if is_retired:
        client.delete(f"/v1/models/{MODEL}?cancel=true").raise_for_status()
    spare = queue.add_worker(model=SPARE, cache_tag="2")
    cancel_and_retry(client, queue, batch)
    assert drain(queue, spare, model=SPARE) == 1


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_retry_that_joins_lines_with_different_pins_waits_unless_unpinned(
    client, queue, start, is_pinned
):
    workers = {m: queue.add_worker(model=m, cache_tag=m) for m in (MODEL, SPARE)}
    batch = start(lines_for_both(3), pin_weights=True)
    for model, worker in workers.items():
        drain(queue, worker, model=model, limit=1)
    retry = cancel_and_retry(client, queue, batch, model=SPARE, pin_weights=is_pinned)
    outcome = drain(queue, workers[SPARE], model=SPARE), reason_of(client, retry)
    assert outcome == ((0, "pinned") if is_pinned else (4, None))
