"""Which weights answered a batch, pinning it to them, moving it, and why work waits."""

import pytest

from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.catalog import ModelKind
from jobs.model.job import Tier
from jobs.model.weights import ServedWeights
from jobs.queue.fleet import WorkerStatus
from tests.support.api_client import chat
from tests.support.batches import CHAT, line, numbered
from tests.support.queue import MODEL, SPARE, echo

pytestmark = [pytest.mark.stacks("embedded", "redis"), pytest.mark.usefixtures("fresh_counts")]
embedded_only = pytest.mark.stacks("embedded", long=["redis"])


@pytest.fixture
def start(batches, queue):
    def start(lines, **options):
        batch = batches.create(lines, **options)
        queue.step_batches()
        return f"/v1/batches/{batch.id}"

    return start


def answered_by(client, batch):
    return [tuple(each.values()) for each in client.get(batch).json()["fingerprints"]]


def reason_of(client, path):
    return (client.get(path).json()["wait_reason"] or {}).get("code")


def lines_of(client, batch):
    wanted = {"batch_id": batch.rpartition("/")[2], "limit": 100, "order": "asc"}
    return client.get("/v1/jobs", params=wanted).json()["data"]


def replace_worker(queue, old, cache_tag):
    queue.fleet.leave(old.worker_id)
    new = queue.add_worker(cache_tag=cache_tag)
    queue.settle()
    return new


def unload(queue, worker, cache_tag, **state):
    weights = ServedWeights(fingerprint=f"fp_{cache_tag}")
    status = WorkerStatus(MODEL, 0, cache_tag, weights=weights, **state)
    queue.fleet.heartbeat(worker.worker_id, status, 600)


def cancel_and_retry(client, queue, batch):
    client.post(f"{batch}/cancel")
    queue.step_batches()
    retry = client.post(f"{batch}/retry").raise_for_status().json()
    queue.step_batches()
    return f"/v1/batches/{retry['id']}"


def lines_for_both(count):
    return [line(f"{model}{n}", model=model) for model in (MODEL, SPARE) for n in range(count)]


def drain(queue, worker, **options):
    return len(queue.drain(worker, Tier.LOW, **options))


@embedded_only
def test_models_and_workers_give_their_weights(client, queue, command):
    queue.add_worker()
    weights = {"source": "org/tiny", "revision": "c0ffee", "fingerprint": "fp_1"}
    for path in ("/v1/models", "/v1/workers"):
        (listed,) = client.get(path).json()["data"]
        assert listed.items() >= weights.items()
    queue.add_worker(cache_tag="2")
    client.submit(chat())
    (model,) = command("models", "list", "--json")["data"]
    assert (model["fingerprint"], model["fingerprints"]) == (None, ["fp_1", "fp_2"])
    row = command("models", "list").splitlines()[1]
    assert row.split() == ["tiny", "open", "org/tiny", "c0ffee", "fp_1", "fp_2", "2", "1", "-"]


def test_a_batch_lists_the_weights_that_answered_it(client, queue, start, command):
    batch, old = start(numbered(6)), queue.add_worker()
    drain(queue, old, limit=2)
    assert answered_by(client, batch) == [(MODEL, "fp_1")]
    assert "Warning" not in command("status", batch.rpartition("/")[2])
    drain(queue, replace_worker(queue, old, "2"))
    assert answered_by(client, batch) == [(MODEL, "fp_1"), (MODEL, "fp_2")]
    assert [job["fingerprint"] for job in lines_of(client, batch)] == ["fp_1"] * 2 + ["fp_2"] * 4
    warning = "Warning: the answers come from different weights under one name: "
    assert f"{warning}tiny (fp_1), tiny (fp_2)" in command("status", batch.rpartition("/")[2])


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


@embedded_only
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


def test_a_model_that_a_restart_left_out_is_shown_with_its_reason_and_its_batch_can_move(
    client, queue, start, command
):
    batch = start(numbered(7))
    queue.fleet.reset(keep_models=[SPARE])
    spare = queue.add_worker(model=SPARE)
    queue.monitor.take_snapshot()
    assert "tiny   low       no      7" in command("queues", "list")
    (low,) = [q for q in client.get("/v1/queues").json()["data"] if q["depth"]]
    assert low["wait_reason"]["code"] == reason_of(client, batch) == "no_worker"
    row = command("models", "list").splitlines()[2]
    assert row.split() == ["tiny", "dropped", "-", "-", "-", "0", "7", "no_worker"]
    assert "no_worker" in command("batches")
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [SPARE]
    assert client.post_job(chat(model=MODEL)).status_code == 404

    command("move", batch.rpartition("/")[2], SPARE)
    queue.settle()
    assert drain(queue, spare, model=SPARE) == 7
    moved = client.get(batch).json()
    assert (moved["status"], moved["model"]) == ("completed", SPARE)
    assert {job["model"] for job in lines_of(client, batch)} == {SPARE}
    assert len(command("models", "list").splitlines()) == 2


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
def test_a_batch_moves_only_to_a_model_that_can_run_it(client, queue, batches):
    queue.fleet.heartbeat("worker_1", WorkerStatus(SPARE, 1, kind=ModelKind.EMBEDDER), 600)
    batch = f"/v1/batches/{batches.create(numbered(1), model=MODEL).id}"
    assert "still being validated" in client.post(batch, json={"model": MODEL}).text
    queue.step_batches()
    assert "cannot answer /v1/chat/completions" in client.post(batch, json={"model": SPARE}).text
    assert client.get(batch).json()["model"] == MODEL


def test_every_wait_shows_its_reason(client, queue, start, command):
    batch, job_id = start(numbered(9)), client.submit(chat(), priority="low")["id"]

    def reasons():
        listed = client.get("/v1/jobs").json()["data"][0]["wait_reason"]
        assert listed == client.get(f"/v1/jobs/{job_id}").json()["wait_reason"]
        return reason_of(client, batch), (listed or {}).get("code")

    assert reasons() == ("no_worker", "no_worker")
    assert "Waiting: No worker is ready to run tiny." in command("status", job_id)
    queue.fleet.heartbeat("worker_1", WorkerStatus(MODEL, 0, unready_reason="No file"), 600)
    assert "has failed to load" in command("status", job_id)
    queue.fleet.heartbeat("worker_1", WorkerStatus(MODEL, 0, is_standby=True), 600)
    assert reasons() == ("not_loaded", "not_loaded")
    queue.add_worker(slots=8)
    assert reasons() == (None, None)
    client.post("/v1/queues/pause", json={"priority": "low"})
    assert reasons() == ("paused", "paused")
    client.post("/v1/queues/resume")
    client.post(batch, json={"paused": True})
    assert reasons() == ("paused", None)
    client.post(batch, json={"paused": False})
    queue.tenants.change("default", max_running=2)
    assert reasons() == (None, None)
    queue.dispatcher.top_up()
    assert reasons() == ("capped", "capped")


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


def test_a_late_pin_goes_to_the_weights_that_are_running_the_batch(client, queue, start):
    batch = start(numbered(8))
    old, (running,) = queue.take(1)
    queue.add_worker(cache_tag="2")
    client.post(batch, json={"pin_weights": True})
    queue.settle()
    old.finish([Outcome(running.attempt, echo(running.body))])
    assert drain(queue, old, pin="fp_1") == 7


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
def test_the_retry_of_a_batch_for_several_models_keeps_each_models_own_pin(client, queue, start):
    old, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    batch = start(lines_for_both(3), pin_weights=True)
    drain(queue, old, limit=1)
    new = replace_worker(queue, old, "3")
    retry = cancel_and_retry(client, queue, batch)
    assert (drain(queue, spare, model=SPARE), drain(queue, new)) == (3, 0)
    assert "weights fp_1, and tiny is now fp_3" in client.get(retry).text


@embedded_only
def test_a_retry_is_not_pinned_to_the_weights_of_a_model_that_has_no_lines_left(
    client, queue, start
):
    own, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    batch = start(lines_for_both(3), pin_weights=True)
    assert drain(queue, own) == 3
    cancel_and_retry(client, queue, batch)
    assert drain(queue, spare, model=SPARE) == 3


@embedded_only
def test_a_retry_keeps_its_pin_when_the_original_is_erased(client, queue, start):
    batch, old = start(numbered(5), pin_weights=True), queue.add_worker()
    drain(queue, old, limit=1)
    retry = cancel_and_retry(client, queue, batch)
    queue.let_time_pass("batches", "finished_at", 10**6)
    queue.erase_expired()
    assert client.get(batch).status_code == 404
    assert drain(queue, replace_worker(queue, old, "2")) == 0
    assert reason_of(client, retry) == "pinned"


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
def test_the_admin_learns_of_a_pinned_retry_that_a_move_leaves_waiting(client, queue, start):
    batch, own = start(numbered(5, model=MODEL), pin_weights=True), queue.add_worker()
    queue.add_worker(model=SPARE, cache_tag="2")
    drain(queue, own, limit=1)
    cancel_and_retry(client, queue, batch)
    assert client.delete(f"/v1/models/{MODEL}?move_to={SPARE}").json()["pinned_batches"] == 1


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
def test_a_copied_answer_is_not_taken_for_that_of_an_earlier_attempt(client, queue):
    old, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    copy = client.submit(chat("Same", model=MODEL), cache=True)
    queue.dispatcher.top_up()
    old.requeue([claim.attempt for claim in old.claim([copy["id"]])], has_crashed=False)
    client.submit(chat("Same", model=SPARE), cache=True)
    queue.drain(spare, Tier.NORMAL, SPARE)
    client.delete(f"/v1/models/{MODEL}", params={"move_to": SPARE})
    queue.settle()
    assert client.job(copy)["fingerprint"] == "fp_2"
    queue.add_worker(model="third", cache_tag="1")
    assert client.job(client.submit(chat("Same", model="third"), cache=True))["status"] == "queued"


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
