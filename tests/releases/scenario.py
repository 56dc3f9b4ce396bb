"""Creates the data that the upgrade tests restore.

This module gives a release jobs, batches and webhooks, and interrupts it so that some of the work
is left unfinished.
"""

import base64
import json
import signal
import time

from tests.releases.dumps import connect
from tests.releases.installation import bearer
from tests.releases.replay import RUN_ARGUMENTS, RUN_STATE, read_objects
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
# The recorder must suspend the engine in the middle of an answer. The reference backend is slow
# enough for that.
RECORDING_SETTINGS = {"HEADRACE_BACKEND": "reference", "HEADRACE_CHECKPOINT_SECONDS": "0.1"}
LONG_ANSWER_TOKENS = 80
# These settings sample with no seed. So if the same text appears after an upgrade, it came from a
# stored result or checkpoint.
UNSEEDED = {"temperature": 1, "top_k": 3}
# The API accepts and ignores these parameters with these values. The OpenAPI document does not
# promise that, so the recording includes them.
IGNORED = {
    "user": "u",
    "store": True,
    "metadata": {"a": "b"},
    "service_tier": "auto",
    "safety_identifier": "s",
    "parallel_tool_calls": True,
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {},
    "n": 1,
    "stream": False,
}


def chat_body(content, **body):
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "temperature": 0, "max_tokens": 8} | body


def batch_file(bodies):
    lines = ({"custom_id": name, "url": CHAT, "body": body} for name, body in bodies.items())
    return "".join(json.dumps(line) + "\n" for line in lines)


def short_and_long_lines():
    """Return two batch lines with short answers, and four with answers long enough to interrupt."""
    short = {f"short-{n}": chat_body(f"Short {n}", **UNSEEDED) for n in range(2)}
    long = {f"long-{n}": chat_body(f"Long {n}", max_tokens=LONG_ANSWER_TOKENS) for n in range(4)}
    return short | long


def store_service_data(installation, url, receiver):
    """Fill a database through a running service, and kill the service while jobs are running.

    Return the facts that a replay needs, every object as the service last returned it, and the
    service's OpenAPI document.
    """
    installation.use_database(url)
    installation.env["HEADRACE_MAX_BATCH_SIZE"] = "5"
    scenario = _create_keys(installation)
    with installation.serve(scenario["keys"]["admin"]) as (process, client):
        openapi = client.read("/openapi.json")
        scenario |= _store_ended_work(client, receiver, scenario)
        scenario |= _store_running_work(client, _engine_of(process), url)
        scenario["waiting jobs"] = _store_waiting_jobs(client)
        scenario["secrets"]["/endpoint"] = _store_pending_webhooks(client, receiver)
        objects = read_objects(client)
    scenario["tokens left"] = _count_tokens_left(url, scenario["half-written job"])
    return scenario | {"recorded_at": time.time()}, objects, openapi


def interrupt_run(installation):
    """Press Ctrl-C when `headrace run` has finished some lines and has begun another."""
    (installation.folder / "in.jsonl").write_text(batch_file(short_and_long_lines()))
    installation.env["HEADRACE_MAX_BATCH_SIZE"] = "2"
    state = installation.folder / RUN_STATE
    with installation.start(*RUN_ARGUMENTS) as process:
        eventually((state / "run.json").exists)
        url = f"sqlite:///{state}/headrace.db"
        eventually(lambda: _count_jobs(url, "started_at IS NOT NULL"), pause=0.002)
        engine = _engine_of(process)
        _step_until(engine, lambda: _count_jobs(url, "status = 'completed'") >= 2)
        for _ in range(10):
            _step(engine)
        process.send_signal(signal.SIGINT)
        eventually(lambda: not _count_jobs(url, "status = 'in_progress'"))
        engine.resume()
        assert process.wait(90) == 130
    assert _count_jobs(url, "checkpoint IS NOT NULL"), "No answer was half written; record again."
    return {"recorded_at": time.time()}


def _create_keys(installation):
    create = ("keys", "create", "--tenant")
    keys = {
        "admin": installation.run(*create, "default", "--admin").strip(),
        "acme": installation.run(*create, "acme").strip(),
        "revoked": installation.run(*create, "acme").strip(),
    }
    installation.run("keys", "revoke", keys["revoked"])
    secret = "whsec_" + base64.b64encode(b"signs a recorded webhook").decode()
    installation.run("tenants", "set", "default", "--webhook-secret", secret)
    quota = "--weight 2.5 --max-running 3 --reserved-slots 1 --requests-per-minute 600"
    installation.run("tenants", "set", "acme", *quota.split(), "--max-priority", "normal")
    return {"keys": keys, "secrets": {"/hook": [secret]}}


def _store_ended_work(client, receiver, scenario):
    def run_job(status, body, **fields):
        job = client.create("/v1/jobs", {"body": body, **fields})
        assert client.wait_until_ended(f"/v1/jobs/{job['id']}")["status"] == status

    def run_batch(status, content):
        batch = client.create("/v1/batches", _batch_request(client, content))
        assert client.wait_until_ended(f"/v1/batches/{batch['id']}")["status"] == status
        return batch["id"]

    metadata = {"text": "it's \u00e9 \U0001f30a \0 \\", "nested": [1, {"a": None}]}
    run_job("completed", chat_body("Hello"), metadata=metadata, webhook_url=receiver.url)
    run_job("completed", chat_body("Stream", stream=True, max_tokens=3))
    run_job(
        "completed",
        {"input": "Respond", "max_output_tokens": 16} | UNSEEDED,
        endpoint="/v1/responses",
    )
    run_job("failed", chat_body("x" * 520))
    cached_job = {"body": chat_body("Cache"), "cache": True}
    run_job("completed", **cached_job)
    acme_key = bearer(scenario["keys"]["acme"])
    client.create(CHAT, chat_body("Another tenant"), headers=acme_key)

    lines = {"good": chat_body("Good"), "refused": chat_body("Hot", temperature=9)}
    batch_id = run_batch("completed", batch_file(lines))
    run_batch("failed", "This line is not JSON.\n")

    client.create("/v1/queues/pause", {})
    run_job("expired", chat_body("Expire"), expires_in=0.1)
    job_request = {"body": chat_body("Cancel", **IGNORED), "priority": "low", "expires_in": 86_400}
    requests = [
        {"path": path, "body": body, "headers": {"Idempotency-Key": "once"}}
        for path, body in [("/v1/jobs", job_request), (f"/v1/batches/{batch_id}/retry", {})]
    ]
    job, retry = (client.create(**request) for request in requests)
    client.create(f"/v1/jobs/{job['id']}/cancel")
    client.wait_until_ended(f"/v1/batches/{retry['id']}")
    return {"cached job": cached_job, "idempotent requests": requests}


def _store_running_work(client, engine, url):
    """Leave a job, a stream and a batch half done, with the engine suspended and queues paused."""
    long = UNSEEDED | {"max_tokens": LONG_ANSWER_TOKENS}
    text_body = {"prompt": "Half", "n": 2, "logprobs": 0} | long
    job = client.create(
        "/v1/jobs", {"endpoint": "/v1/completions", "body": text_body, "priority": "high"}
    )
    stream = client.create("/v1/jobs", {"body": chat_body("Half", stream=True, **long)})
    lines = short_and_long_lines() | {"refused": chat_body("Hot", temperature=9)}
    batch = client.create("/v1/batches", _batch_request(client, batch_file(lines)))

    def batch_now():
        return client.read(f"/v1/batches/{batch['id']}")

    eventually(lambda: batch_now()["status"] == "in_progress")
    engine.suspend()
    client.create("/v1/queues/resume", {})
    has_checkpoint = "checkpoint IS NOT NULL AND batch_id IS"
    _step_until(
        engine,
        lambda: (
            batch_now()["request_counts"]["completed"] >= 2
            and _count_jobs(url, f"{has_checkpoint} NOT NULL")
        ),
    )
    client.create("/v1/queues/pause", {})
    assert _count_jobs(url, f"{has_checkpoint} NULL") == 2, "An answer has ended; record again."
    return {
        "half-written job": job["id"],
        "half-written stream": stream["id"],
        "running batch": batch["id"],
    }


def _store_waiting_jobs(client):
    sampled = {"seed": 7, "frequency_penalty": 0.5, "stop": "never"} | UNSEEDED
    chat_extras = {"prediction": {}, "modalities": ["text"], "response_format": {"type": "text"}}
    text_body = {"prompt": "Text", "temperature": 0, "best_of": 1, "suffix": "", "echo": False}
    response_body = {"input": "Later", "temperature": 0, "max_output_tokens": 16, "tools": []}
    response_body |= {"include": [], "tool_choice": "auto", "truncation": "disabled"}
    requests = [
        {"body": chat_body("Wait", **IGNORED, **chat_extras), "expires_in": 86_400, "cache": True},
        {"body": chat_body("Sample", **sampled), "priority": "low", "fallback_models": ["tiny"]},
        {"body": chat_body("Choose", choice=["yes", "no"])},
        {"endpoint": "/v1/completions", "body": text_body | IGNORED},
        {"endpoint": "/v1/responses", "body": response_body | IGNORED},
    ]
    return [client.create("/v1/jobs", request)["id"] for request in requests]


def _store_pending_webhooks(client, receiver):
    """Leave two webhook deliveries pending after a failed attempt.

    One is for a registered endpoint, and one for a job's `webhook_url`. Return the endpoint's old
    and new signing secrets.
    """
    url = receiver.url.replace("/hook", "/endpoint")
    request = {"name": "cancellations", "url": url, "event_types": ["job.cancelled"]}
    endpoint = client.create("/v1/webhook_endpoints", request)
    rotation = {"keep_old_secret_active_for_24_hours": True}
    rotated = client.create(f"/v1/webhook_endpoints/{endpoint['id']}/rotate_secret", rotation)
    receiver.status = 503
    job = client.create("/v1/jobs", {"body": chat_body("Notify"), "webhook_url": receiver.url})
    client.create(f"/v1/jobs/{job['id']}/cancel")

    def tried():
        deliveries = client.read("/v1/webhook_deliveries?status=pending")["data"]
        return [delivery for delivery in deliveries if delivery["attempts"]]

    eventually(lambda: len(tried()) == 2)
    return [endpoint["signing_secret"], rotated["signing_secret"]]


def _batch_request(client, content):
    form = {
        "purpose": "batch",
        "expires_after[anchor]": "created_at",
        "expires_after[seconds]": 86_400,
    }
    file = client.create("/v1/files", data=form, files={"file": ("in.jsonl", content)})
    return {"input_file_id": file["id"], "endpoint": CHAT, "metadata": {"purpose": "recording"}}


def _engine_of(process):
    (engine,) = [each for each in process.children() if "--multiprocessing-fork" in each.cmdline()]
    return engine


def _step(engine):
    """Let the engine process run for about one token, and leave it suspended."""
    engine.resume()
    time.sleep(0.002)
    engine.suspend()


def _step_until(engine, condition):
    eventually(lambda: _step(engine) or condition(), pause=0.05)


def _count_jobs(url, condition):
    """Count jobs in SQL, because the API hides checkpoints and `headrace run` exposes no API."""
    with connect(url) as connection:
        return connection.execute(f"SELECT count(*) FROM jobs WHERE {condition}").fetchone()[0]


def _count_tokens_left(url, job_id):
    """Read the job's checkpoint, and return how many tokens its choices have yet to generate."""
    with connect(url) as connection:
        (text,) = connection.execute(
            f"SELECT checkpoint FROM jobs WHERE id = '{job_id}'"
        ).fetchone()
    _weights, _seed, choices, *_ = json.loads(text)
    return sum(LONG_ANSWER_TOKENS - len(tokens) for _index, tokens, *_ in choices)
