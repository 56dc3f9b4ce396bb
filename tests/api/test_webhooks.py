"""Endpoints and deliveries, with the test in the place of the scheduler."""

import time

import openai
import pytest
import standardwebhooks

from jobs.background import task_scheduler
from jobs.db.leases import lease_rows
from jobs.db.tables.webhooks import deliveries
from jobs.model.job import Tier
from jobs.queue.finish import FinishTransaction
from jobs.webhooks import delivery
from jobs.webhooks.signing import tenant_secret
from tests.support.batches import numbered
from tests.support.client import chat

DAY = 86_400


@pytest.fixture
def tickets(queue):
    return lambda: lease_rows(
        queue.database, deliveries, task_scheduler.due_deliveries(queue.database), 60
    )


@pytest.fixture
def deliver(queue, sender, tickets):
    def deliver(given=None):
        for lease in given or tickets():
            delivery.Courier(queue.database, sender).deliver(lease)

    return deliver


def log(client, **params):
    return client.get("/v1/webhook_deliveries", params=params).json()["data"]


def register(stock, receiver, *event_types):
    return stock.webhooks.create(name="n\0", url=receiver.url, event_types=list(event_types))


def end_a_job(client, **fields):
    return client.cancel(client.submit(chat(), **fields))


def test_each_way_of_ending_is_told_to_the_webhook_url(
    client, stock, batches, queue, receivers, deliver
):
    receiver = receivers()
    hook = {"webhook_url": receiver.url}
    expected = {
        "job.cancelled": end_a_job(client, **hook)["id"],
        "job.expired": client.submit(chat(), expires_in=1e-9, priority="high", **hook)["id"],
        "job.completed": client.submit(chat(), **hook)["id"],
        "batch.completed": batches.create(numbered(3), **hook).id,
        "batch.failed": batches.create(b"null", **hook).id,
        "batch.cancelled": stock.batches.cancel(batches.create(numbered(1), **hook).id).id,
        "batch.expired": batches.create(numbered(1), "1h", **hook).id,
    }
    queue.let_time_pass("batches", "expires_at", 3601)
    queue.step_batches()
    queue.dispatcher.repair()
    queue.answer(1, Tier.NORMAL)
    queue.answer(3)
    deliver()

    secret, told = tenant_secret(queue.database, "default"), []
    for request in receiver.received:
        event = stock.webhooks.unwrap(request.body, request.headers, secret=secret)
        assert standardwebhooks.Webhook(secret).verify(request.body, request.headers)
        assert (event.object, event.id) == ("event", request.headers["webhook-id"])
        told.append((event.type, request.event["data"]["id"]))
    assert sorted(told) == sorted(expected.items())  # and none for a batch's lines
    assert {delivery["status"] for delivery in log(client)} == {"delivered"}
    queue.erase_expired(older_than=0)
    assert log(client) == []


def test_a_result_and_its_event_are_stored_together_or_not_at_all(client, queue, monkeypatch):
    job = client.submit(chat(), webhook_url="http://127.0.0.1:1/")
    monkeypatch.setattr(FinishTransaction, "enqueue_webhooks", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        queue.answer(1, Tier.NORMAL)
    assert (client.job(job)["status"], log(client)) == ("in_progress", [])


def test_endpoints_through_the_stock_client(client, stock, receivers, deliver):
    wanted, unwanted = receivers(), receivers(status=418)
    endpoint = register(stock, wanted, "batch.completed")
    other = register(stock, unwanted, "job.failed")
    assert [e.id for e in stock.webhooks.list(limit=1)] == [other.id, endpoint.id]
    assert "signing_secret" not in stock.webhooks.retrieve(endpoint.id).model_dump()
    assert "job.cancelled" in stock.webhooks.event_types.list().data

    stock.webhooks.update(endpoint.id, event_types=["job.cancelled", "job.cancelled"])
    end_a_job(client)
    deliver()
    (request,) = wanted.received
    stock.webhooks.verify_signature(request.body, request.headers, secret=endpoint.signing_secret)
    assert unwanted.received == []

    assert stock.webhooks.test(other.id, event_type="batch.failed").status_code == 418
    (sample,) = unwanted.received
    event = stock.webhooks.unwrap(sample.body, sample.headers, secret=other.signing_secret)
    assert event.type == "batch.failed"

    end_a_job(client)
    assert stock.webhooks.delete(endpoint.id).deleted
    deliver()
    assert (len(wanted.received), log(client)[0]["status"]) == (1, "failed")
    with pytest.raises(openai.NotFoundError):
        stock.webhooks.retrieve(endpoint.id)


def test_after_a_rotation_both_secrets_sign_for_a_day(stock, queue, receivers):
    receiver = receivers()
    endpoint = register(stock, receiver, "batch.completed")
    secrets = [endpoint.signing_secret]

    def rotate(**options):
        secrets.append(stock.webhooks.rotate_secret(endpoint.id, **options).signing_secret)

    def signers():
        stock.webhooks.test(endpoint.id, event_type="batch.completed")
        request, found = receiver.received[-1], []
        for number, secret in enumerate(secrets):
            try:
                stock.webhooks.verify_signature(request.body, request.headers, secret=secret)
            except openai.InvalidWebhookSignatureError:
                continue
            found.append(number)
        return found

    rotate(keep_old_secret_active_for_24_hours=True)
    queue.let_time_pass("webhook_endpoints", "old_secret_expires_at", DAY - 600)
    assert signers() == [0, 1]
    queue.let_time_pass("webhook_endpoints", "old_secret_expires_at", 600)
    assert signers() == [1]
    rotate()
    assert signers() == [2]


def test_ten_tries_over_three_days_with_one_id_and_then_a_replay(client, queue, receivers, deliver):
    receiver, waits = receivers(status=500), []
    end_a_job(client, webhook_url=receiver.url)
    deliver()
    while (delivery := log(client)[0])["status"] == "pending":
        waits.append(delivery["next_attempt_at"] - delivery["attempts"][-1]["at"])
        queue.let_time_pass("webhook_deliveries", "due_at", 2 * DAY)
        deliver()
    assert [attempt["status_code"] for attempt in delivery["attempts"]] == [500] * 10
    assert 2.3 * DAY < sum(waits) < 3.6 * DAY
    assert log(client, status="failed") == [delivery]

    receiver.status = 200
    client.post(f"/v1/webhook_deliveries/{delivery['id']}/replay").raise_for_status()
    deliver()
    assert log(client)[0]["status"] == "delivered"
    sent = [(request.headers["webhook-id"], request.body) for request in receiver.received]
    assert sent == [(delivery["event_id"], sent[0][1])] * 11


def test_retry_after_is_honoured(client, receivers, deliver, tickets):
    end_a_job(client, webhook_url=receivers(status=429, headers={"Retry-After": "7200"}).url)
    start = time.time()
    deliver()
    assert start + 7199 < log(client)[0]["next_attempt_at"] < time.time() + 7201
    assert tickets() == []


def test_410_disables_an_endpoint_until_it_is_enabled_again(client, stock, receivers, deliver):
    receiver = receivers(status=410)
    endpoint = register(stock, receiver, "job.cancelled")
    for _ in range(2):
        end_a_job(client)
        deliver()
    (delivery,) = log(client)
    assert (delivery["status"], stock.webhooks.retrieve(endpoint.id).enabled) == ("failed", False)
    replay = f"/v1/webhook_deliveries/{delivery['id']}/replay"
    assert client.post(replay).json()["error"]["code"] == "webhook_endpoint_disabled"

    mended = receivers()
    assert stock.webhooks.update(endpoint.id, url=mended.url).enabled
    client.post(replay).raise_for_status()
    deliver()
    assert (len(receiver.received), len(mended.received)) == (1, 1)


def test_a_task_that_is_repeated_or_late_sends_nothing(client, queue, receivers, deliver, tickets):
    receiver = receivers()
    end_a_job(client, webhook_url=receiver.url)
    lost = tickets()
    assert (len(lost), tickets()) == (1, [])
    queue.let_time_pass("webhook_deliveries", "leased_until", 61)
    second = tickets()
    deliver(lost)
    assert receiver.received == []
    deliver(second * 2)
    assert len(receiver.received) == 1


def test_receivers_that_hang_leave_room_for_the_others(client, tickets, monkeypatch):
    monkeypatch.setattr(task_scheduler, "DELIVERIES_AT_ONCE", 12)
    monkeypatch.setattr(task_scheduler, "PER_RECEIVER", 3)
    taken = []
    for port in range(1, 6):  # none is ever called, so none gives its connections back
        for path in range(5):
            end_a_job(client, webhook_url=f"http://127.0.0.1:{port}/{path}")
        taken.append(len(tickets()))
    assert taken == [3, 3, 1, 1, 1]


def test_a_private_destination_is_refused_by_every_route(client, stock, receivers):
    url, endpoint = "http://192.168.0.1/", register(stock, receivers(), "job.failed")
    for response in (
        client.post_job(chat(), webhook_url=url),
        client.post("/v1/webhook_endpoints", json={"url": url, "event_types": ["job.failed"]}),
        client.post(f"/v1/webhook_endpoints/{endpoint.id}", json={"url": url}),
    ):
        assert response.status_code == 400
        assert "--webhook-allow" in response.json()["error"]["message"]
