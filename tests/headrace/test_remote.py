"""The client commands, such as `submit`, `status` and `bench`, against one real `serve`."""

import json
import math
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from headrace.bench.curve import Point, best_point, workers_for
from headrace.bench.load import LoadGenerator
from headrace.cli import app
from headrace.client import ServiceClient
from jobs.model.errors import ConfigurationError, Unavailable
from tests.support.api_client import endless
from tests.support.batches import Batches, numbered
from tests.support.commands import Command
from tests.support.servers import free_port
from tests.support.waiting import eventually

KEY = "the-first-key-of-this-service"


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    place = "--port", 0, "--data-dir", tmp_path_factory.mktemp("data"), "--admin-key", KEY
    with Command("serve", "--model", f"tiny={tiny_model}", *place) as server:
        yield server.client(KEY)


@pytest.fixture
def run(client):
    def run(*arguments, status=0, **options):
        env = {"HEADRACE_URL": str(client.base_url), "HEADRACE_API_KEY": KEY}
        result = CliRunner().invoke(
            app, list(map(str, arguments)), env=env, catch_exceptions=False, **options
        )
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def test_submit_status_and_cancel(run, client):
    job = run("submit", "-", "--max-tokens", 5, "--wait", "--json", input="\ufeffné".encode())
    assert (
        client.get(f"/v1/jobs/{job['id']}/request").json()["body"]["messages"][0]["content"] == "né"
    )
    assert run("status", job["id"], "--json") == job
    assert "not that" in run("submit", "refuse", "--wait", status=1)
    job_id = client.submit(endless())["id"]
    assert run("cancel", job_id) == run("status", job_id) == f"{job_id} is cancelled\n"
    batch = Batches(client.openai()).create(numbered(3))
    assert "3 of 3 completed" in run("status", batch.id, "--wait")


def test_an_answer_cannot_command_the_terminal(run, client):
    job = client.run(endless(choice=["\x1b[2Jé\n"]))
    assert run("status", job["id"]).endswith("\\x1b[2Jé\n\n")


def test_workers_and_queues(run, client):
    assert [worker["model"] for worker in run("workers", "--json")["data"]] == ["tiny"]
    assert run("workers").split()[:2] == ["ID", "MODEL"]
    eventually(lambda: run("queues", "list", "--json")["data"])
    assert [q["paused"] for q in run("queues", "pause", "--priority", "low", "--json")["data"]] == [
        False,
        False,
        True,
    ]
    job_id = run("submit", "Hello", "--priority", "low", "--max-tokens", 1).strip()
    eventually(lambda: run("queues", "list", "--json")["data"][2]["depth"] == 1)
    assert "yes" not in run("queues", "resume")
    assert "is completed" in run("status", job_id, "--wait")


@pytest.mark.parametrize(
    "command",
    [
        ["submit", "Hi"],
        pytest.param(["workers"], marks=pytest.mark.long),
        pytest.param(["queues", "pause"], marks=pytest.mark.long),
        pytest.param(["bench"], marks=pytest.mark.long),
    ],
)
def test_no_service_or_a_wrong_key_is_one_line(client, headrace, command):
    nowhere = headrace(*command, "--url", f"http://127.0.0.1:{free_port()}")
    stranger = headrace(*command, "--url", client.base_url, "--api-key", "wrong")
    for process, cause in ((nowhere, "Cannot reach the service"), (stranger, "key is wrong")):
        assert (process.wait(), process.output.count("\n"), cause in process.output) == (1, 1, True)


def test_a_key_is_trimmed_and_never_shown(run):
    assert run("workers", "--api-key", f"{KEY}\r", "--json")["data"]
    with pytest.raises(ConfigurationError, match=r"^--api-key has a character that no key has$"):
        run("workers", "--api-key", "sec\nret")


def test_an_answer_that_is_not_ours_is_named(client):
    with pytest.raises(ConfigurationError, match="not as Headrace does"):
        ServiceClient(str(client.base_url)).get("/healthz")


def test_an_outage_loses_no_job_id_and_no_measured_rate(run, monkeypatch, tmp_path):
    def measure(load, rate, seconds):
        if rate > 1:
            raise Unavailable("down")
        return Point.of([0], [1], 1, seconds)

    monkeypatch.setattr(LoadGenerator, "measure", measure)
    plan = "--rate", 1, "--rate", 2, "--max-tokens", 1, "--prompt-words", 1
    with pytest.raises(Unavailable):
        run("bench", *plan, "--plot", tmp_path / "p.svg")
    assert len(ElementTree.parse(tmp_path / "p.svg").findall("{*}circle")) == 3
    monkeypatch.setattr(ServiceClient, "get", Mock(side_effect=Unavailable("down")))
    with pytest.raises(Unavailable, match="headrace status job_"):
        run("submit", "Hi", "--max-tokens", 1, "--wait")


def test_bench_measures_each_rate_and_draws_it(run, tmp_path):
    plan = "--rate", 5, "--rate", 10, "--seconds", 1, "--max-tokens", 3, "--prompt-words", 5
    found = run("bench", *plan, "--target-rate", 100, "--plot", tmp_path / "p.svg", "--json")
    assert [(p["sent"], p["unanswered"]) for p in found["points"]] == [(5, 0), (10, 0)]
    assert all(0 < p["p50"] <= p["p95"] <= p["p99"] for p in found["points"])
    assert all(
        p["tokens_per_second"] == pytest.approx(3 * p["throughput"]) for p in found["points"]
    )
    assert len(ElementTree.parse(tmp_path / "p.svg").findall("{*}circle")) == 6
    text = run("bench", "--slo", 0.001, *plan[4:], "--plot", tmp_path / "p.svg")
    assert text.count("\n") == 4  # The sweep stops at the first rate that misses the SLO.
    assert "No rate was sustained" in text


def test_the_best_rate_is_sustained_and_gives_the_workers():
    def point(rate, latency_of):
        sent = [number / rate for number in range(100 * rate)]
        return Point.of(sent, [latency_of(at) for at in sent], 0, seconds=100)

    easy, best = point(1, lambda _: 1), point(4, lambda _: 5)
    # This latency keeps growing, and stays within the SLO only because the run is short.
    growing = point(6, lambda at: 1 + at / 5)
    shedding = point(8, lambda at: math.inf if at % 10 < 1 else 1)
    assert (best.throughput, shedding.p95, shedding.unanswered) == (4, None, 80)
    assert best_point([easy, best, growing, shedding], slo=30) is best
    assert growing.throughput == pytest.approx(5, rel=0.01)
    # Latency that rises while the engine's slots fill, and then levels off, is sustainable.
    assert point(10, lambda at: min(4 + at, 20)).meets(slo=30)
    assert workers_for(21, best, workers=2) == (11, 105, 10)
