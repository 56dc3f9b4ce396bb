"""Tests of the Prometheus rules and Grafana queries, with a real Prometheus and service."""

import json
import re
import subprocess
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml

from tests.support.api_client import chat, endless
from tests.support.batches import Batches, numbered
from tests.support.scraping import scrape
from tests.support.servers import Server, program
from tests.support.waiting import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
KEY = "the-first-key-of-this-cluster"


class Prometheus(Server):
    def __init__(self, ports):
        super().__init__()
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        (job,) = config["scrape_configs"]
        job["authorization"]["credentials_file"] = str(self.folder / "key")
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        (self.folder / "key").write_text(KEY)
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def command(self):
        places = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        return [program("prometheus"), *places, f"--web.listen-address=127.0.0.1:{self.port}"]

    def ping(self):
        self.query("1")

    def get(self, path, **parameters):
        url = f"http://127.0.0.1:{self.port}/api/v1/{path}"
        try:
            return (
                httpx.get(url, params=parameters, trust_env=False).raise_for_status().json()["data"]
            )
        except httpx.HTTPError as error:
            raise OSError from error

    def query(self, expression):
        found = self.get("query", query=expression.replace("$__rate_interval", "10m"))["result"]
        return [
            float(each["value"][1])
            for each in found
            if isinstance(each, dict) and each["value"][1] != "NaN"
        ]


def test_promtool_accepts_the_rules():
    subprocess.run(
        [program("promtool"), "check", "rules", DEPLOY / "prometheus/alerts.yml"], check=True
    )


@pytest.mark.long
@pytest.mark.stacks("redis")
def test_every_query_has_data_and_the_counts_are_the_databases(
    database_url, broker, headrace, tiny_model, receivers
):
    env = {"HEADRACE_DATABASE_URL": database_url, "HEADRACE_BROKER_URL": broker.url}
    env |= {"HEADRACE_MODEL": f"tiny={tiny_model}", "HEADRACE_WEBHOOK_ALLOW": "127.0.0.1"}
    apis = [headrace("api", "--port", 0, "--admin-key", KEY, env=env) for _ in range(2)]
    tasks = headrace("tasks", env=env)
    options = "--max-batch-size", 4, "--log-format", "json"
    workers = [headrace("worker", *options, env=env) for _ in range(2)]
    one, other = (api.client(KEY) for api in apis)
    with Prometheus([one.base_url.port, other.base_url.port]) as prometheus:
        eventually(lambda: prometheus.query("headrace_workers") == [2, 2])
        Batches(one.openai()).create(numbered(30))
        cancelled = other.cancel(other.started(other.submit(endless())))
        failed = one.run(chat("refuse"))
        for client in (one, other) * 3:
            client.run(chat("Hello " * 9, max_tokens=9), webhook_url=receivers().url)
        eventually(lambda: prometheus.query("max(headrace_webhook_lag_seconds_count)") == [6])
        ended = "sum by (instance) (headrace_jobs_ended_total)"
        eventually(lambda: prometheus.query(ended) == [38, 38])
        # The metrics that this worker reported must remain after it stops.
        assert workers[0].stop() == 0

        panels = json.loads((DEPLOY / "grafana/headrace.json").read_text())["panels"]
        for target in (target for panel in panels for target in panel["targets"]):
            assert prometheus.query(target["expr"]), target
        (group,) = prometheus.get("rules")["groups"]
        for rule in group["rules"]:
            assert (rule["health"], rule["state"] != "firing") == ("ok", True)
            assert all(
                prometheus.query(name) for name in re.findall(r"headrace_\w+", rule["query"])
            )

    text, total = one.get("/metrics").content, scrape(other)
    subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)
    with psycopg.connect(database_url) as connection:
        rows = connection.execute("SELECT status, result FROM jobs").fetchall()
    usages = [json.loads(result)["usage"] for _, result in rows if result]
    for status in ("completed", "failed", "cancelled"):
        assert total("jobs_ended_total", status=status) == [row[0] for row in rows].count(status)
    for ours, theirs in (("prompt", "prompt"), ("output", "completion")):
        assert total(f"{ours}_tokens_total") == sum(usage[f"{theirs}_tokens"] for usage in usages)
    assert total("cold_start_seconds_count") == 2
    assert total("time_to_first_token_seconds_count") == 36

    entries = [json.loads(line) for worker in workers for line in worker.output.splitlines()]
    (entry,) = (each for each in entries if each.get("job_id") == failed["id"])
    assert "invalid_prompt" in entry["message"]
    assert f"{cancelled['id']} cancelled" in apis[1].output
    assert not any("Hello" in process.output for process in (*apis, *workers, tasks))
