"""Retiring a model, and what becomes of its work."""

import pytest

from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.catalog import ModelKind
from jobs.model.errors import ConfigurationError
from jobs.model.job import Tier
from jobs.queue.fleet import WorkerStatus
from jobs.queue.retirement import REMEMBERED_SECONDS, has_retired
from tests.support.api_client import chat
from tests.support.batch_paths import cancel_and_retry, lines_of
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded", long=["redis"])
on_both = pytest.mark.stacks("embedded", "redis")

FAILURE = {"code": "worker_error", "message": "No."}


@pytest.fixture(autouse=True)
def workers(queue):
    return {model: queue.add_worker(slots=16, model=model) for model in (MODEL, SPARE)}


def retire(client, model, **wanted):
    return client.delete(f"/v1/models/{model}", params=wanted)


@pytest.fixture
def backlog(client, queue, batches):
    """Give `tiny` two jobs, a batch of its own, and one line of a batch that it shares."""
    jobs = [client.submit(chat(model=MODEL), fallback_models=[SPARE]) for _ in range(2)]
    own = batches.create(numbered(3, model=MODEL))
    shared = batches.create([line("a", model=MODEL), line("b", model=SPARE)])
    queue.step_batches()
    queue.dispatcher.top_up()
    return jobs, own, shared


@on_both
def test_retiring_a_model_with_work_says_how_much_and_what_to_do(client, backlog, command):
    with pytest.raises(ConfigurationError, match="2 jobs and 4 lines in 2 batches") as refusal:
        command("models", "retire", MODEL)
    assert "--move-to" in str(refusal.value)
    assert "--cancel" in str(refusal.value)
    for wrong in ({"move_to": "unknown"}, {"move_to": MODEL}, {"move_to": SPARE, "cancel": True}):
        assert client.delete(f"/v1/models/{MODEL}", params=wrong).is_client_error
    assert client.delete("/v1/models/unknown").status_code == 404
    client.post("/v1/routes", json={"name": "chat", "shares": {SPARE: 1}})
    assert "The route chat sends" in client.delete(f"/v1/models/{SPARE}?cancel=true").text
    assert "is a route" in retire(client, "chat").text
    assert client.post_job(chat(model=MODEL)).status_code == 202


@on_both
def test_a_retired_models_work_moves_and_the_model_is_then_forgotten(
    client, queue, batches, workers, backlog, command
):
    jobs, own, shared = backlog
    unread = batches.create(numbered(2, model=MODEL))
    client.post("/v1/queues/pause", json={"model": MODEL, "priority": "high"})
    command("models", "retire", MODEL, "--move-to", SPARE)
    assert client.post_job(chat(model=MODEL)).status_code == 404
    # This job was accepted at the moment of the retirement.
    jobs.append({"id": queue.submit()})
    queue.let_time_pass("models", "retired_at", 60)
    queue.let_time_pass("batches", "created_at", 60)
    queue.settle()
    assert not has_retired(queue.database, MODEL)
    queue.step_batches()
    queue.settle()
    assert has_retired(queue.database, MODEL)
    assert workers[MODEL].claim(queue.pull_all()) == []
    for tier in (Tier.NORMAL, Tier.LOW):
        queue.drain(workers[SPARE], tier, SPARE)
    assert {(job["status"], job["model"]) for job in map(client.job, jobs)} == {
        ("completed", SPARE)
    }
    assert [batches.now(each).request_counts.completed for each in (own, shared, unread)] == [
        3,
        2,
        2,
    ]
    queue.fleet.leave(workers[MODEL].worker_id)
    queue.settle()
    queue.monitor.take_snapshot()
    assert [model["model"] for model in client.get("/v1/queues").json()["models"]] == [SPARE]
    queue.let_time_pass("models", "retired_at", REMEMBERED_SECONDS)
    retire(client, SPARE)
    assert queue.count_rows("models", "pauses") == [1, 0]


@on_both
def test_a_retired_models_work_can_be_cancelled(client, queue, batches, workers, backlog):
    jobs, own, shared = backlog
    assert client.delete(f"/v1/models/{MODEL}", params={"cancel": True}).is_success
    queue.settle()
    queue.step_batches()
    queue.drain(workers[SPARE], Tier.LOW, SPARE)
    assert {client.job(job)["status"] for job in jobs} == {"cancelled"}
    assert batches.now(own).status == "cancelled"
    assert [len(lines) for lines in batches.files(shared)] == [1, 1]


def test_a_retired_model_stays_so_until_a_new_process_serves_it(client, queue, openai_client):
    queue.fleet.reset(keep_models=[MODEL, SPARE])  # No worker has loaded the model yet.
    assert openai_client.models.delete(SPARE).deleted
    queue.let_time_pass("models", "retired_at", 60)
    queue.settle()
    queue.add_worker(model=SPARE)
    assert [model.id for model in openai_client.models.list()] == [MODEL]
    assert client.submit(chat())["model"] == MODEL
    queue.fleet.revive(SPARE)
    assert client.submit(chat(model=SPARE))["model"] == SPARE


def test_a_moved_job_still_falls_back(client, queue, workers):
    queue.fleet.announce("third")
    job = client.submit(chat(model=MODEL), fallback_models=[SPARE])
    client.delete(f"/v1/models/{MODEL}", params={"move_to": "third"})
    queue.settle()
    assert client.job(job)["model"] == "third"
    queue.let_time_pass("jobs", "fallback_at", 100)
    queue.settle()
    assert client.job(job)["model"] == SPARE


@pytest.mark.parametrize("wanted", [{"cancel": True}, {"move_to": "third"}])
def test_work_that_only_fell_back_to_a_retired_model_returns_to_its_own(
    client, queue, batches, workers, wanted
):
    queue.fleet.announce("third")
    batch = batches.create(numbered(30, model=MODEL), fallback_models=[SPARE], fallback_after=0)
    job = client.submit(chat(model=MODEL), fallback_models=[SPARE], fallback_after=0)
    queue.step_batches()
    queue.settle()
    assert client.job(job)["model"] == SPARE
    retire(client, SPARE, **wanted).raise_for_status()
    queue.fleet.leave(workers[SPARE].worker_id)
    for _ in range(2):
        queue.let_time_pass("jobs", "fallback_at", 200)
        queue.settle()
    assert [len(queue.drain(workers[MODEL], tier)) for tier in (Tier.NORMAL, Tier.LOW)] == [1, 30]
    assert batches.now(batch).model == MODEL


def test_nothing_falls_back_to_a_retired_model(client, queue, batches):
    batch = batches.create(numbered(30, model=MODEL), fallback_models=[SPARE], fallback_after=0)
    job = client.submit(chat(model=MODEL), fallback_models=[SPARE], fallback_after=0)
    retire(client, SPARE, cancel=True).raise_for_status()
    queue.step_batches()
    queue.settle()
    assert (client.job(job)["model"], queue.broker.depth(Queue(SPARE, Tier.LOW))) == (MODEL, 0)
    assert batches.now(batch).request_counts.failed == 0


@on_both
def test_a_batch_returns_when_the_model_that_it_moved_to_is_retired(
    client, queue, batches, workers
):
    batch = batches.create(numbered(20, model=MODEL))
    queue.step_batches()
    _, running = queue.take(1)
    client.post(f"/v1/batches/{batch.id}", json={"model": SPARE})
    queue.settle()
    retire(client, SPARE, move_to=MODEL).raise_for_status()
    queue.settle()
    assert len(queue.drain(workers[MODEL], Tier.LOW)) == 20 - len(running)


def test_work_follows_a_chain_of_retirements(client, queue, workers):
    queue.fleet.announce("third")
    job = client.submit(chat(model=MODEL))
    (claim,) = workers[MODEL].claim([job["id"]])
    retire(client, MODEL, move_to=SPARE).raise_for_status()
    assert "still has 1 job." in retire(client, SPARE).text
    retire(client, SPARE, move_to="third").raise_for_status()
    workers[MODEL].requeue([claim.attempt], has_crashed=True)
    queue.settle()
    assert client.job(job)["model"] == "third"


@on_both
def test_a_spilled_line_counts_as_its_own_models_work(client, queue, batches, workers):
    third = queue.add_worker(model="third")
    queue.fleet.leave(workers[MODEL].worker_id)
    batch = batches.create(numbered(1, model=MODEL), fallback_models=[SPARE], fallback_after=0)
    queue.step_batches()
    queue.settle()
    (claim,) = workers[SPARE].claim(queue.broker.pull(Queue(SPARE, Tier.LOW), 1))
    assert "1 line on a fallback model" in retire(client, MODEL).text
    retire(client, MODEL, move_to="third").raise_for_status()
    queue.let_time_pass("models", "retired_at", 60)
    queue.settle()
    workers[SPARE].finish([Outcome(claim.attempt, error=FAILURE)])
    queue.settle()
    queue.drain(third, Tier.LOW, "third")
    assert batches.now(batch).request_counts.completed == 1


def test_a_batch_that_is_being_validated_counts_as_work(client, batches):
    batches.create(numbered(1), model=MODEL)
    assert "1 batch that is being validated" in retire(client, MODEL).text
    assert retire(client, SPARE).is_success


def test_a_retry_that_is_being_validated_counts_as_the_successors_work(client, queue, batches):
    path = f"/v1/batches/{batches.create(numbered(1), model=MODEL).id}"
    queue.step_batches()
    client.post(f"{path}/cancel")
    queue.step_batches()
    retire(client, MODEL, move_to=SPARE).raise_for_status()
    client.post(f"{path}/retry").raise_for_status()
    assert "1 batch that is being validated" in retire(client, SPARE).text


def test_a_dropped_models_work_moves_only_to_a_model_of_its_kind(client, queue, backlog):
    queue.fleet.reset(keep_models=[SPARE])
    queue.fleet.heartbeat("worker_1", WorkerStatus(SPARE, 1, kind=ModelKind.EMBEDDER), 600)
    assert "of the kind generator" in retire(client, MODEL, move_to=SPARE).text


@pytest.mark.parametrize("is_routed", [False, True])
def test_the_retry_of_a_batch_does_not_go_to_a_retired_model(
    client, queue, batches, workers, is_routed
):
    client.post("/v1/routes", json={"name": "chat", "shares": {MODEL: 1}})
    batch = batches.create(numbered(3, model="chat" if is_routed else MODEL), pin_weights=True)
    queue.step_batches()
    client.post("/v1/routes", json={"name": "chat", "shares": {SPARE: 1}})
    retire(client, MODEL, **{"cancel": True} if is_routed else {"move_to": SPARE})
    queue.settle()
    client.post(f"/v1/batches/{batch.id}/cancel")
    queue.step_batches()
    client.post(f"/v1/batches/{batch.id}/retry").raise_for_status()
    queue.step_batches()
    assert queue.drain(workers[MODEL], Tier.LOW) == []
    queue.settle()
    assert len(queue.drain(workers[SPARE], Tier.LOW, SPARE)) == 3


@pytest.mark.parametrize(("cache_tag", "reason"), [("1", None), ("2", "pinned")])
def test_the_admin_learns_of_pinned_batches_that_a_move_leaves_waiting(
    client, queue, batches, workers, command, cache_tag, reason
):
    third = queue.add_worker(model="third", cache_tag=cache_tag)
    batch = batches.create(numbered(40, model=MODEL), pin_weights=True)
    queue.step_batches()
    queue.drain(workers[MODEL], Tier.LOW, limit=1)
    assert ("Warning" in command("models", "retire", MODEL, "--move-to", "third")) == bool(reason)
    queue.settle()
    listed = command("models", "list", "--json")["data"][-1]
    assert (listed["id"], (listed["wait_reason"] or {}).get("code")) == ("third", reason)
    assert bool(queue.drain(third, Tier.LOW, "third")) != bool(reason)
    assert "Several" not in command("status", batch.id)


def test_a_retry_whose_model_has_been_retired_asks_for_another(client, queue, batches):
    path = f"/v1/batches/{batches.create(numbered(1, model=MODEL)).id}"
    client.post(f"{path}/cancel")
    queue.step_batches()
    retire(client, MODEL).raise_for_status()
    assert "Give the retry a model" in client.post(f"{path}/retry").text
    assert client.post(f"{path}/retry", json={"model": SPARE}).is_success


def retried_lines(client, queue, batch):
    """Cancel the batch, and return the lines of its retry."""
    retry = cancel_and_retry(client, queue, f"/v1/batches/{batch.id}")
    queue.settle()
    return lines_of(client, retry)


def test_each_line_of_a_retry_follows_the_model_that_it_names(client, queue, batches):
    queue.fleet.announce("third")
    batch = batches.create([line(name, model=name) for name in (MODEL, SPARE, "unknown")])
    queue.step_batches()
    retire(client, MODEL, move_to="third")
    queue.settle()
    moved, kept, refused = retried_lines(client, queue, batch)
    assert (moved["model"], kept["model"], refused["status"]) == ("third", SPARE, "failed")


@pytest.mark.parametrize("named", [{}, {"model": MODEL}])
def test_a_retry_follows_a_default_model_that_was_retired(client, queue, batches, workers, named):
    queue.fleet.leave(workers[SPARE].worker_id)
    batch = batches.create([line("a", **named), line("b", model="unknown")])
    queue.step_batches()
    for model in (SPARE, "third"):
        queue.add_worker(model=model)
    retire(client, MODEL, move_to=SPARE)
    queue.settle()
    moved, refused = retried_lines(client, queue, batch)
    assert (moved["status"], moved["model"], refused["status"]) == ("queued", SPARE, "failed")


def test_a_retry_leaves_out_a_fallback_model_that_was_retired(client, queue, batches):
    batch = batches.create(numbered(1, model=MODEL), fallback_models=[SPARE])
    retire(client, SPARE).raise_for_status()
    assert [job["model"] for job in retried_lines(client, queue, batch)] == [MODEL]


@pytest.mark.parametrize("is_retired", [False, True])
def test_a_job_returns_from_a_lost_fallback_to_its_models_successor(
    client, queue, workers, is_retired
):
    queue.add_worker(model="third")
    job = client.submit(chat(model=MODEL), fallback_models=[SPARE], fallback_after=0)
    queue.settle()
    retire(client, MODEL, move_to="third")
    queue.settle()
    assert client.job(job)["model"] == SPARE
    if is_retired:
        retire(client, SPARE, cancel=True)
    else:
        queue.fleet.leave(workers[SPARE].worker_id)
        queue.let_time_pass("jobs", "fallback_at", 1000)
    queue.settle()
    assert (client.job(job)["status"], client.job(job)["model"]) == ("queued", "third")


@on_both
def test_retiring_a_fallback_model_does_not_undo_a_move(client, queue, batches, workers):
    third = queue.add_worker(model="third")
    batch = batches.create(numbered(100, model=MODEL), fallback_models=[SPARE], fallback_after=0)
    queue.step_batches()
    queue.settle()
    running = workers[SPARE].claim(queue.broker.pull(Queue(SPARE, Tier.LOW), 1))
    assert running
    client.post(f"/v1/batches/{batch.id}", json={"model": "third"})
    retire(client, SPARE, move_to=MODEL).raise_for_status()
    for _ in range(2):
        queue.settle()
    assert len(queue.drain(third, Tier.LOW, "third")) == 100 - len(running)


@on_both
def test_lines_on_their_way_to_a_model_count_as_its_work(client, queue, batches):
    batch = batches.create(numbered(1, model=MODEL))
    queue.step_batches()
    queue.take(1)  # The line moves only if it is requeued.
    client.post(f"/v1/batches/{batch.id}", json={"model": SPARE})
    assert "still has 1 line on its way" in retire(client, SPARE).text
    retire(client, SPARE, cancel=True).raise_for_status()
    queue.let_time_pass("models", "retired_at", 60)
    assert not has_retired(queue.database, SPARE)
