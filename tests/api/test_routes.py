"""Routes, and the comparison and guard of a canary."""

import random
from collections import Counter

import pytest

from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.catalog import ModelKind
from jobs.model.errors import ConfigurationError
from jobs.model.job import Tier
from jobs.queue.fleet import WorkerStatus
from tests.support.api_client import chat
from tests.support.batches import numbered
from tests.support.queue import MODEL, SPARE, echo

pytestmark = pytest.mark.stacks("embedded", long=["redis"])
on_both = pytest.mark.stacks("embedded", "redis")

ROUTE = "org/chat #1"
PATH = "/v1/routes/org/chat%20%231"
HOOK = "http://127.0.0.1:9/"


@pytest.fixture(autouse=True)
def workers(queue):
    random.seed(0)
    return {model: queue.add_worker(slots=400, model=model) for model in (MODEL, SPARE)}


def put_route(client, shares, name=ROUTE, **fields):
    return client.post("/v1/routes", json={"name": name, "shares": shares, **fields})


def models_of(client, batch):
    lines = client.get("/v1/jobs", params={"batch_id": batch.id, "limit": 100}).json()["data"]
    return {(job["route"], job["model"]) for job in lines}


def run_routed(client, queue, workers, count, seconds, outcome=None):
    """Submit jobs to the route, and end each after its model's running time in `seconds`."""
    for _ in range(count):
        client.submit(chat(model=ROUTE))
    queue.dispatcher.top_up()
    for model, worker in workers.items():
        claims = worker.claim(queue.broker.pull(Queue(model, Tier.NORMAL), count))
        queue.let_time_pass("jobs", "created_at started_at", seconds[model])
        worker.finish([(outcome or answer)(model, claim) for claim in claims])
    queue.monitor.take_snapshot()


def answer(_, claim):
    return Outcome(claim.attempt, echo(claim.body))


@on_both
def test_a_route_divides_jobs_by_its_shares_and_each_says_where_it_ran(client, command):
    text = command("models", "route", ROUTE, f"{MODEL}=80", f"{SPARE}=20%")
    assert text == f"{ROUTE} goes to 80% tiny, 20% spare. The guard is off.\n"
    jobs = [client.submit(chat(model=ROUTE)) for _ in range(100)]
    assert {job["route"] for job in jobs} == {ROUTE}
    assert 3 < Counter(job["model"] for job in jobs)[SPARE] < 40
    assert client.submit(chat(model=SPARE))["route"] is None
    assert ROUTE in [model.id for model in client.openai().models.list()]
    command("models", "route", ROUTE, "--remove")
    assert client.post_job(chat(model=ROUTE)).status_code == 404


@pytest.mark.parametrize("is_named_in_lines", [True, False])
def test_a_batch_stays_on_one_model(client, queue, batches, is_named_in_lines):
    put_route(client, {MODEL: 1, SPARE: 1})
    lines = numbered(10, model=ROUTE if is_named_in_lines else "unknown")
    made = [batches.create(lines, model=None if is_named_in_lines else ROUTE) for _ in range(8)]
    put_route(client, {MODEL: 1})
    queue.step_batches()
    found = [models_of(client, batch) for batch in made]
    assert {len(each) for each in found} == {1}
    assert set().union(*found) == {(ROUTE, MODEL), (ROUTE, SPARE)}


def test_a_route_may_take_over_a_models_name_and_skips_a_model_that_has_gone(client, queue):
    put_route(client, {SPARE: 1}, name=MODEL)
    assert client.submit(chat(model=MODEL))["model"] == SPARE
    client.delete(f"/v1/routes/{MODEL}")
    put_route(client, {MODEL: 1, SPARE: 1000})
    queue.fleet.reset(keep_models=[MODEL])
    assert client.submit(chat(model=ROUTE))["model"] == MODEL
    assert [version["share"] for version in client.get(PATH).json()["versions"]] == [1, 0]
    assert client.get(PATH.replace("routes", "models")).json()["shares"] == {MODEL: 1}


def test_each_body_is_checked_for_the_model_that_it_goes_to(client, queue):
    queue.fleet.announce("remote", is_upstream=True)
    for target, status in (("remote", 202), (MODEL, 400)):
        put_route(client, {target: 1})
        assert client.post_job(chat(model=ROUTE, only_theirs=1)).status_code == status


@pytest.mark.parametrize(
    ("name", "shares", "cause"),
    [
        ("new", {MODEL: 95, "unknown": 5}, "'unknown' is not known"),
        ("new", {"a\0b": 5}, "is not known"),
        (SPARE, {SPARE: 95, MODEL: 5}, "cannot lead to itself"),
        ("new", {ROUTE: 1}, "is a route"),
        (MODEL, {SPARE: 1}, "leads to the model tiny"),
        ("new", {MODEL: 100, SPARE: 0}, "greater than 0"),
        ("new", {MODEL: -1}, "greater than 0"),
        ("new", {MODEL: "5"}, "valid number"),
        ("new", {}, "at least 1"),
        ("new", {MODEL: 1, "vectors": 1}, "different kinds"),
        ("a\nb", {MODEL: 1}, "printable"),
    ],
)
def test_a_bad_route_is_refused_and_changes_nothing(client, queue, name, shares, cause):
    for model, kind in ((MODEL, ModelKind.GENERATOR), ("vectors", ModelKind.EMBEDDER)):
        queue.fleet.heartbeat(f"worker_{model}", WorkerStatus(model, 1, kind=kind), 600)
    put_route(client, {MODEL: 1})
    response = put_route(client, shares, name)
    assert response.is_client_error
    assert cause in response.json()["error"]["message"]
    assert [route["id"] for route in client.get("/v1/routes").json()["data"]] == [ROUTE]


@pytest.mark.parametrize("shares", [["tiny"], ["tiny=0"], ["tiny=nan"], ["=5"], ["a=1", "a=2"], []])
def test_the_command_names_a_share_that_it_cannot_read(command, shares):
    with pytest.raises(ConfigurationError, match="share"):
        command("models", "route", "chat", *shares)


def test_the_command_notices_a_missing_name(command):
    with pytest.raises(ConfigurationError, match="NAME comes before"):
        command("models", "route", f"{MODEL}=95", f"{SPARE}=5")


@on_both
def test_compare_shows_the_versions_side_by_side(client, queue, workers, command):
    turn = Counter()

    def outcome(model, claim):
        turn[model] += 1
        if model == SPARE and turn[model] <= 2:
            return Outcome(claim.attempt, error={"code": "worker_error", "message": "No."})
        reason = "length" if model == SPARE and turn[model] == 3 else "stop"
        return Outcome(claim.attempt, echo(claim.body) | {"choices": [{"finish_reason": reason}]})

    put_route(client, {MODEL: 3, SPARE: 1})
    client.submit(chat(model=MODEL))
    run_routed(client, queue, workers, 40, {MODEL: 100, SPARE: 400}, outcome)
    baseline, canary = command("models", "compare", ROUTE, "--json")["versions"]
    assert baseline["completed"] + canary["completed"] == 38
    assert [(v["share"], v["failed"], v["cut_off"]) for v in (baseline, canary)] == [
        (0.75, 0, 0),
        (0.25, 2, 1),
    ]
    assert [baseline["p50_seconds"], canary["p95_seconds"]] == pytest.approx([100, 400], rel=0.06)
    assert baseline["tokens_per_second"] == pytest.approx(2 / 100, rel=0.06)
    assert command("models", "compare", ROUTE).splitlines()[3].split()[:2] == [SPARE, "25.0%"]
    assert put_route(client, {MODEL: 3, SPARE: 1}, guard=True).json()["versions"][1]["failed"] == 2
    changed = put_route(client, {MODEL: 1, SPARE: 1}).json()
    assert (changed["guard"], changed["versions"][1]["failed"]) == (True, 0)


@on_both
def test_the_guard_takes_back_a_slow_canary_and_sends_one_webhook(client, queue, workers, command):
    put_route(client, {MODEL: 50, SPARE: 50}, webhook_url=HOOK)
    run_routed(client, queue, workers, 70, {MODEL: 100, SPARE: 200})
    assert client.get(PATH).json()["shares"] == {MODEL: 50, SPARE: 50}
    put_route(client, {MODEL: 50, SPARE: 50}, guard=True)
    for _ in range(2):
        queue.monitor.take_snapshot()
    route = client.get(PATH).json()
    assert route["shares"] == {MODEL: 100}
    assert [version["share"] for version in route["versions"]] == [1, 0]
    assert "took back spare. Its jobs ran 2.0 times as long" in command("models", "compare", ROUTE)
    (delivery,) = client.get("/v1/webhook_deliveries").json()["data"]
    event = [delivery[key] for key in ("event_type", "subject_id", "url")]
    assert event == ["route.rolled_back", ROUTE, HOOK]
    assert {client.submit(chat(model=ROUTE))["model"] for _ in range(10)} == {MODEL}


def test_the_guard_takes_back_a_canary_whose_worker_has_gone(client, queue, workers):
    put_route(client, {MODEL: 1, SPARE: 10**6}, guard=True)
    client.submit(chat(model=ROUTE))
    queue.let_time_pass("jobs", "created_at", 200)
    queue.monitor.take_snapshot()
    assert client.get(PATH).json()["rollbacks"] == []
    queue.fleet.leave(workers[SPARE].worker_id)
    queue.monitor.take_snapshot()
    assert "no worker" in client.get(PATH).json()["rollbacks"][0]["reason"]
