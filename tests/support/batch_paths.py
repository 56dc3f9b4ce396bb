"""Helpers that run and inspect a batch, which they know by its path in the API."""

from jobs.model.job import Tier
from tests.support.batches import line
from tests.support.queue import MODEL, SPARE


def lines_for_both(count):
    return [line(f"{model}{n}", model=model) for model in (MODEL, SPARE) for n in range(count)]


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


def cancel_and_retry(client, queue, batch, **changes):
    client.post(f"{batch}/cancel")
    queue.step_batches()
    retry = client.post(f"{batch}/retry", json=changes).raise_for_status().json()
    queue.step_batches()
    return f"/v1/batches/{retry['id']}"


def drain(queue, worker, **options):
    return len(queue.drain(worker, Tier.LOW, **options))
