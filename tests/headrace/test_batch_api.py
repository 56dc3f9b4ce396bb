"""The Batch API and webhooks, through the official `openai` client, against real processes."""

import json
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion

from tests.support.api_client import chat, text_of
from tests.support.batches import Batches, ids_of, line, numbered
from tests.support.servers import free_port
from tests.support.waiting import eventually


@pytest.mark.stacks("rabbitmq", long=["embedded", "redis"])
def test_a_script_for_openai_runs_unchanged(service, receivers, headrace):
    stock, batches, receiver = service.stock, Batches(service.stock), receivers()
    types = ["batch.completed", "batch.cancelled"]
    endpoint = stock.webhooks.create(name="mine", url=receiver.url, event_types=types)
    lines = numbered(12, model="gpt-4o-mini", max_tokens=8)
    if service.broker:
        # Run a job so that the broker has a queue, and then wipe the broker. The batch must still
        # finish. Lost jobs are published again behind newer ones, so a wipe before the second
        # batch would let its endless lines overtake its short one.
        assert service.client.run(chat(max_tokens=2), priority="low")["status"] == "completed"
        service.broker.flush()
    done = batches.ended(batches.create([line("long", "word " * 20_000), *lines]))
    output, (error,) = batches.files(done)
    assert (done.status, ids_of(output)) == ("completed", ids_of(lines))
    assert (error["custom_id"], error["error"]["code"]) == ("long", "context_length_exceeded")
    answers = [ChatCompletion.model_validate(item["response"]["body"]) for item in output]
    assert answers[5].choices[0].message.content == text_of(service.client.run(lines[5]["body"]))
    assert done.usage.total_tokens == sum(answer.usage.total_tokens for answer in answers)

    endless = numbered(20, max_tokens=32_000, ignore_eos=True)
    stopped = batches.create([line("short", max_tokens=2), *endless])
    batches.wait_until(stopped, lambda batch: batch.request_counts.completed)
    stock.batches.cancel(stopped.id)
    assert batches.ended(stopped).status == "cancelled"
    assert list(map(ids_of, batches.files(stopped))) == [["short"], ids_of(endless)]
    # The cancelled batch has freed its slots, so a new job can run.
    assert service.client.run(chat(max_tokens=2))["status"] == "completed"

    assert [batch.id for batch in stock.batches.list(limit=1)] == [stopped.id, done.id]
    assert len(list(stock.files.list(limit=2))) == 6
    events = [
        stock.webhooks.unwrap(request.body, request.headers, secret=endpoint.signing_secret)
        for request in receiver.wait_for(2)
    ]
    assert {event.type: event.data.id for event in events} == {
        "batch.completed": done.id,
        "batch.cancelled": stopped.id,
    }
    shown = headrace("tenants", "show", "default", env=service.env)
    assert (shown.wait(), json.loads(shown.output)["webhook_secret"]) == (0, service.secret)
    assert service.tasks.stop() == 0
    assert "Traceback" not in service.tasks.output


@pytest.mark.long
def test_every_event_arrives_after_the_receiver_was_down_and_tasks_was_killed(service, receivers):
    client, port, hanging = service.client, free_port(), receivers(hangs=True)

    def run_jobs(url, count):
        jobs = [client.submit(chat(max_tokens=1), webhook_url=url) for _ in range(count)]
        return {client.ended(job)["id"] for job in jobs}

    def log(**params):
        return client.get("/v1/webhook_deliveries", params={"limit": 100, **params}).json()["data"]

    while_down = run_jobs(f"http://127.0.0.1:{port}/", 3)
    eventually(lambda: all(delivery["attempts"] for delivery in log()))
    in_flight = run_jobs(hanging.url, 12)
    hanging.wait_for(8)
    service.tasks.kill()

    hanging.answering.set()
    back = receivers(port=port)
    service.start_tasks()
    eventually(lambda: client.is_ready() and len(log(status="delivered")) == 15)
    for receiver, job_ids in ((back, while_down), (hanging, in_flight)):
        for request in receiver.received:
            service.stock.webhooks.unwrap(request.body, request.headers, secret=service.secret)
        assert {request.event["data"]["id"] for request in receiver.received} == job_ids
        assert len({r.headers["webhook-id"] for r in receiver.received}) == len(job_ids)
    assert len(hanging.received) > len(in_flight)  # Interrupted deliveries were sent again.


@pytest.mark.long
def test_a_batch_outlives_a_kill_half_way(service):
    batches, lines = Batches(service.stock), numbered(40, max_tokens=100, ignore_eos=True)
    batch = batches.create(lines)
    batches.wait_until(batch, lambda batch: batch.request_counts.completed)
    before = service.client.get(f"/v1/batches/{batch.id}/results").json()["data"]
    service.tasks.kill()
    service.start_tasks()
    eventually(service.client.is_ready)
    output, _ = batches.files(batches.ended(batch))
    assert ids_of(output) == ids_of(lines)
    assert before
    assert all(item in output for item in before)


@pytest.mark.long
def test_the_examples_run(shared_server, tmp_path, request):
    client = shared_server.client()
    env = {"OPENAI_BASE_URL": str(client.base_url.join("/v1")), "OPENAI_API_KEY": "unused"}
    for name, last_words in [
        ("batch.py", "3 succeeded"),
        ("live_results.py", "rhine: "),
        ("webhook.py", "batch.completed"),
    ]:
        script = request.config.rootpath / "examples" / name
        assert last_words in subprocess.check_output(
            [sys.executable, script], env=env, cwd=tmp_path, timeout=90, text=True
        )
