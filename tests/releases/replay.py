"""Replays a recorded release: restores its data, finishes its work, and returns what happened.

The recorder replays with the release itself, and saves the results. The upgrade tests replay with
the current code, and compare their results with the saved ones.
"""

import json
import re
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.releases.compatibility import describe_metrics
from tests.releases.dumps import restore_database
from tests.releases.installation import bearer
from tests.releases.recording import Relocation
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

DATABASES = ("sqlite", "postgresql")
RUN_ARGUMENTS = ("run", "in.jsonl", "--output", "out.jsonl")
RUN_STATE = "out.jsonl.headrace"
# The values of fields with these names can differ from one replay to the next.
UNREPEATABLE = re.compile(r"created|.*_at|cached_tokens|(output|error)_file_id")


def replay_service(installation, recording, kind, url, count_tokens=lambda: None):
    """Serve the recorded database, resume its paused queues, and return what the API showed.

    Also return the webhook requests, and how many tokens the half-written job took to finish.
    `count_tokens` returns how many tokens the engine has generated, or None if that is unknown.
    """
    scenario, seen = recording.read(f"{kind}/scenario.json"), {}
    # The receiver does not answer at first, so that the pending deliveries stay as stored.
    with Receiver(hangs=True) as receiver:
        relocation = Relocation(scenario["recorded_at"], f"127.0.0.1:{receiver.port}")
        restore_database(url, relocation.apply(recording.read_text(f"{kind}/database.sql")))
        installation.use_database(url)
        # SQLite is left for `serve` to migrate, so that both ways to upgrade are tried.
        if kind == "postgresql":
            installation.run("migrate")
        started_at = time.time()
        with installation.serve(scenario["keys"]["admin"]) as (_, client):
            eventually(lambda: _has_settled(client, scenario, started_at), pause=0.1)
            seen["objects"] = read_objects(client)
            seen["paused"] = {q["priority"]: q["paused"] for q in client.read("/v1/queues")["data"]}
            seen["counters"] = _read_counters(client)
            seen["access"] = _read_access(installation, client, scenario)
            receiver.answering.set()
            seen["deliveries"] = _await_deliveries(client, seen["objects"])
            messages = list(receiver.received)
            seen["events"] = {message.event["id"]: message.event for message in messages}

            num_tokens_before = count_tokens()
            client.create("/v1/queues/resume", {"priority": "high"})
            seen["half-written job"] = _await_job(client, scenario["half-written job"])
            num_tokens = None if num_tokens_before is None else count_tokens() - num_tokens_before

            client.create("/v1/queues/resume", {})
            seen["stream"] = _await_stream(client, scenario["half-written stream"])
            seen["waiting jobs"] = {
                id_: _await_job(client, id_) for id_ in scenario["waiting jobs"]
            }
            seen["batch"] = _await_batch(client, scenario["running batch"])
            seen["repeated requests"] = _repeat_requests(client, scenario)
            seen["metrics"] = describe_metrics(client.fetch("/metrics").text)
    return relocation.revert(seen), messages, num_tokens


def replay_run(installation, recording):
    """Restore the folder of an interrupted `headrace run`, and give the same command again."""
    relocation = Relocation(recording.read("run/scenario.json")["recorded_at"])
    source, folder = recording.folder / "run/files", installation.folder
    for file in filter(lambda path: path.is_file(), source.rglob("*")):
        target = folder / file.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        if file.suffix == ".sql":
            restore_database(
                f"sqlite:///{target.with_suffix('')}", relocation.apply(file.read_text())
            )
        else:
            target.write_bytes(file.read_bytes())
    installation.run(*RUN_ARGUMENTS)
    lines = _parse_lines((folder / "out.jsonl").read_text())
    return {"lines": _repeatable(lines), "state is removed": not (folder / RUN_STATE).exists()}


def read_objects(client):
    """Return the stored jobs, batches, files and webhook objects, keyed by their API path.

    A listing is reduced to its ids.
    """
    found = {}

    def read_list(path, query=""):
        page = client.read(f"{path}?limit=100{query}")
        assert not page["has_more"]
        found[f"{path}?limit=100{query}"] = [each["id"] for each in page["data"]]
        paths = [f"{path}/{each['id']}" for each in page["data"]]
        found.update({each: client.read(each) for each in paths})
        return paths

    job_paths = read_list("/v1/jobs")
    for path in read_list("/v1/batches"):
        found[f"{path}/results"] = client.read(f"{path}/results")
        read_list("/v1/jobs", f"&batch_id={found[path]['id']}")
    for path in read_list("/v1/files"):
        found[f"{path}/content"] = client.fetch(f"{path}/content").text
    read_list("/v1/webhook_endpoints")
    read_list("/v1/webhook_deliveries")
    for path in job_paths:
        found[f"{path}/request"] = request = client.read(f"{path}/request")
        if request["endpoint"] == "/v1/responses":
            response_path = path.replace("/jobs/job_", "/responses/resp_")
            found[response_path] = client.read(response_path)
        if request["body"].get("stream") and found[path]["finished_at"]:
            found[f"{path}/events"] = _read_chunks(client, path)
    for value in found.values():
        # These two fields are estimates, which are computed and not stored.
        if isinstance(value, dict):
            value.pop("queue_position", None)
            value.pop("estimated_finish_at", None)
    return found


def _has_settled(client, scenario, started_at):
    """Return whether the jobs recorded as running are requeued, and queue statistics are fresh."""
    queries = ("", f"&batch_id={scenario['running batch']}")
    if any(client.read(f"/v1/jobs?status=in_progress{query}")["data"] for query in queries):
        return False
    return started_at < (client.read("/v1/queues")["as_of"] or 0)


def _read_counters(client):
    return {
        " ".join(
            [sample.name, *(sample.labels[name] for name in sorted(sample.labels))]
        ): sample.value
        for family in text_string_to_metric_families(client.fetch("/metrics").text)
        for sample in family.samples
        if family.type == "counter" and sample.value
    }


def _read_access(installation, client, scenario):
    access = {"keys": _parse_lines(installation.run("keys", "list"))}
    access["tenant"] = json.loads(installation.run("tenants", "show", "acme"))
    for name, key in scenario["keys"].items():
        jobs = client.get("/v1/jobs?limit=100", headers=bearer(key))
        workers = client.get("/v1/workers", headers=bearer(key))
        access[f"with the {name} key"] = {
            "statuses": [jobs.status_code, workers.status_code],
            "jobs": [job["id"] for job in jobs.json().get("data", [])],
        }
    return access


def _await_deliveries(client, objects):
    def outcome(path):
        delivery = client.read(path)
        status_codes = [attempt["status_code"] for attempt in delivery["attempts"]]
        return delivery["status"] != "pending" and [delivery["status"], status_codes]

    paths = [path for path in objects if path.startswith("/v1/webhook_deliveries/")]
    return {path: eventually(lambda path=path: outcome(path)) for path in paths}


def _await_job(client, job_id):
    return _repeatable(client.wait_until_ended(f"/v1/jobs/{job_id}"))


def _await_stream(client, job_id):
    job, chunks = _await_job(client, job_id), _read_chunks(client, f"/v1/jobs/{job_id}")
    pieces = (c["delta"].get("content") or "" for chunk in chunks for c in chunk.get("choices", []))
    return {"job": job, "streamed text": "".join(pieces)}


def _await_batch(client, batch_id):
    batch = client.wait_until_ended(f"/v1/batches/{batch_id}")
    found = {"batch": batch}
    for name in ("output", "error"):
        content = client.fetch(f"/v1/files/{batch[f'{name}_file_id']}/content")
        found[name] = _parse_lines(content.text)
    results = client.read(f"/v1/batches/{batch_id}/results")["data"]
    found["results"] = sorted(line["custom_id"] for line in results)
    return _repeatable(found)


def _repeat_requests(client, scenario):
    """Repeat the recorded requests that had an Idempotency-Key or used the response cache."""
    ids = [client.create(**request)["id"] for request in scenario["idempotent requests"]]
    job = _await_job(client, client.create("/v1/jobs", scenario["cached job"])["id"])
    return {"ids": ids, "cached": job["result"].get("cached"), "choices": job["result"]["choices"]}


def _read_chunks(client, job_path):
    events = client.fetch(f"{job_path}/events").text
    chunks = map(json.loads, re.findall(r"^data: (\{.*)", events, re.MULTILINE))
    return [chunk for chunk in chunks if chunk["object"] != "job"]


def _parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def _repeatable(value):
    """Replace each value that differs between replays with the name of its type."""
    if isinstance(value, list):
        return [_repeatable(item) for item in value]
    if isinstance(value, dict):
        return {
            key: type(item).__name__
            if item is not None and UNREPEATABLE.fullmatch(key)
            else _repeatable(item)
            for key, item in value.items()
        }
    return value
