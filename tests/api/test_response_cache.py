"""The response cache, and the deduplication of identical lines in a batch."""

import hashlib
import json

import pytest

from jobs.model.attempt import Outcome
from jobs.model.bodies.chat import ChatBody
from jobs.model.job import Tier
from jobs.queue.cache import digest_of
from tests.support.api_client import chat
from tests.support.batches import CHAT, line
from tests.support.queue import prompts

pytestmark = pytest.mark.stacks("embedded", long=["redis"])


@pytest.mark.stacks("embedded", "redis")
def test_an_identical_request_is_answered_at_once_and_marked(client, queue):
    first = client.submit(chat("a", max_tokens=5), cache=True)
    queue.drain(queue.add_worker())
    again = client.submit(chat("a", model="tiny", max_tokens=5.0, n=1, user="u"), cache=True)
    assert (again["status"], again["attempts"]) == ("completed", 0)
    assert (again["result"]["text"], again["result"]["cached"]) == ("a", True)
    assert again["result"]["usage"]["prompt_tokens_details"] == {"cached_tokens": 3}
    assert "cached" not in client.job(first)["result"]


def test_anything_that_could_change_the_answer_is_a_miss(client, queue):
    sampled = chat("a", temperature=1)
    first = client.submit(chat("a"), cache=True)
    client.submit(sampled, cache=True)
    client.submit(sampled | {"seed": 1}, cache=True)
    queue.drain(worker := queue.add_worker())

    def hits(body, tenant="default", cache=True):
        job_id = queue.submit(tenant, body=body, cache=cache)
        return queue.store.cancel(tenant, job_id).status == "completed"

    assert hits(chat("a"))
    assert hits(sampled | {"seed": 1})
    assert not any(map(hits, (chat("b"), chat("a", max_tokens=5), sampled, sampled | {"seed": 2})))
    assert not hits(chat("a"), cache=False)
    assert not hits(chat("a"), tenant="other")
    client.delete(f"/v1/jobs/{first['id']}")
    assert not hits(chat("a"))
    queue.fleet.leave(worker.worker_id)
    queue.add_worker(cache_tag="2")
    assert not hits(sampled | {"seed": 1})


@pytest.mark.parametrize(
    ("body", "is_reused"),
    [
        (chat(), True),
        (chat(choice=["a"]), False),
        (chat([{"type": "text", "text": "a"}] * 2), False),
        (chat(messages=[{"role": "system", "content": "a"}] * 2), False),
        (chat(response_format={"type": "json_object"}), False),
    ],
)
def test_an_answer_that_the_first_release_may_have_got_wrong_is_not_reused(body, is_reused):
    read = ChatBody.read(body)
    first_key = json.dumps(["tenant", CHAT, read.model_dump(exclude_defaults=True)])
    first_digest = hashlib.sha256(first_key.encode()).hexdigest()
    assert (digest_of("tenant", CHAT, read) == first_digest) is is_reused


def run_all_lines(queue, worker):
    done = []
    for _ in range(20):
        done += queue.drain(worker, Tier.LOW)
        queue.dispatcher.repair()
    return sorted(prompts(done))


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.stacks("embedded", "redis")
def test_identical_lines_run_once_if_their_batch_asks(batches, queue, cache):
    texts = "abababcabababab"
    batch = batches.create([line(n, text) for n, text in enumerate(texts)], cache=cache)
    queue.step_batches()
    worker = queue.add_worker(slots=32)
    assert run_all_lines(queue, worker) == sorted(set(texts) if cache else texts)
    output, _ = batches.files(batch)
    bodies = [item["response"]["body"] for item in output]
    assert "".join(body["text"] for body in bodies) == texts
    assert sum("cached" in body for body in bodies) == (12 if cache else 0)


@pytest.mark.parametrize(("first_status", "runs"), [("cancelled", 1), ("failed", 3)])
def test_duplicate_lines_still_run_if_the_first_is_cancelled_or_fails(
    batches, queue, first_status, runs
):
    batch = batches.create([line(n, "same") for n in range(4)], cache=True)
    queue.step_batches()
    worker, (first,) = queue.take(4)
    if first_status == "cancelled":
        queue.store.cancel("default", first.attempt.job_id)
    else:
        worker.finish([Outcome(first.attempt, error={"code": "c", "message": "m"})])
    assert len(run_all_lines(queue, worker)) == runs
    assert [len(lines) for lines in batches.files(batch)] == [3, 1]
