"""Webhook endpoints and deliveries. The tests act as the task scheduler."""

import ssl
import time

import openai
import pytest
import standardwebhooks

from jobs.background import task_scheduler
from jobs.db.leases import lease_rows
from jobs.db.tables.webhooks import deliveries
from jobs.model.job import Tier
from jobs.queue.finish import FinishTransaction
from jobs.webhooks.delivery import Deliverer
from jobs.webhooks.sender import WebhookSender
from jobs.webhooks.signing import tenant_secret
from tests.support.api_client import chat
from tests.support.batches import numbered
from tests.support.secure_brokers import new_certificate

DAY = 86_400


@pytest.fixture
def lease_due(queue):
    return lambda seconds=60: lease_rows(
        queue.database, deliveries, task_scheduler.due_deliveries(queue.database), seconds
    )


@pytest.fixture
def deliver(queue, sender, lease_due):
    def deliver(leases=None):
        for lease in leases or lease_due():
            Deliverer(queue.database, sender).deliver(lease)

    return deliver


def delivery_log(client, **params):
    return client.get("/v1/webhook_deliveries", params=params).json()["data"]


def register(openai_client, receiver, *event_types):
    return openai_client.webhooks.create(
        name="n\0", url=receiver.url, event_types=list(event_types)
    )


def end_a_job(client, **fields):
    return client.cancel(client.submit(chat(), **fields))


def server_context(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate.file, certificate.key)
    return context


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_each_final_status_is_sent_to_the_webhook_url(
    client, openai_client, batches, queue, receivers, deliver
):
    receiver = receivers()
    hook = {"webhook_url": receiver.url}
    expected = {
        "job.cancelled": end_a_job(client, **hook)["id"],
        "job.expired": client.submit(chat(), expires_in=1e-9, priority="high", **hook)["id"],
        "job.completed": client.submit(chat(), **hook)["id"],
        "batch.completed": batches.create(numbered(3), **hook).id,
        "batch.failed": batches.create(b"null", **hook).id,
        "batch.cancelled": openai_client.batches.cancel(batches.create(numbered(1), **hook).id).id,
        "batch.expired": batches.create(numbered(1), "1h", **hook).id,
    }
    queue.let_time_pass("batches", "expires_at", 3601)
    queue.step_batches()
    queue.dispatcher.repair()
    queue.answer(1, Tier.NORMAL)
    queue.answer(3)
    deliver()

    secret, events = tenant_secret(queue.database, "default"), []
    for request in receiver.received:
        event = openai_client.webhooks.unwrap(request.body, request.headers, secret=secret)
        assert standardwebhooks.Webhook(secret).verify(request.body, request.headers)
        assert (event.object, event.id) == ("event", request.headers["webhook-id"])
        events.append((event.type, request.event["data"]["id"]))
    assert sorted(events) == sorted(expected.items())  # A batch's lines send no events.
    assert {delivery["status"] for delivery in delivery_log(client)} == {"delivered"}
    queue.erase_expired(older_than=0)
    assert delivery_log(client) == []


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_a_result_and_its_event_are_stored_together_or_not_at_all(client, queue, monkeypatch):
    job = client.submit(chat(), webhook_url="http://127.0.0.1:1/")
    monkeypatch.setattr(FinishTransaction, "enqueue_webhooks", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        queue.answer(1, Tier.NORMAL)
    assert (client.job(job)["status"], delivery_log(client)) == ("in_progress", [])


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_endpoints_can_be_managed_through_the_openai_client(
    client, openai_client, receivers, deliver
):
    wanted, unwanted = receivers(), receivers(status=418)
    endpoint = register(openai_client, wanted, "batch.completed")
    other = register(openai_client, unwanted, "job.failed")
    assert [e.id for e in openai_client.webhooks.list(limit=1)] == [other.id, endpoint.id]
    assert "signing_secret" not in openai_client.webhooks.retrieve(endpoint.id).model_dump()
    assert "job.cancelled" in openai_client.webhooks.event_types.list().data

    openai_client.webhooks.update(endpoint.id, event_types=["job.cancelled", "job.cancelled"])
    end_a_job(client)
    deliver()
    (request,) = wanted.received
    openai_client.webhooks.verify_signature(
        request.body, request.headers, secret=endpoint.signing_secret
    )
    assert unwanted.received == []

    assert openai_client.webhooks.test(other.id, event_type="batch.failed").status_code == 418
    (sample,) = unwanted.received
    event = openai_client.webhooks.unwrap(sample.body, sample.headers, secret=other.signing_secret)
    assert event.type == "batch.failed"

    end_a_job(client)
    assert openai_client.webhooks.delete(endpoint.id).deleted
    deliver()
    assert (len(wanted.received), delivery_log(client)[0]["status"]) == (1, "failed")
    with pytest.raises(openai.NotFoundError):
        openai_client.webhooks.retrieve(endpoint.id)


def test_after_a_rotation_both_secrets_sign_for_a_day(openai_client, queue, receivers):
    receiver = receivers()
    endpoint = register(openai_client, receiver, "batch.completed")
    secrets = [endpoint.signing_secret]

    def rotate(**options):
        secrets.append(openai_client.webhooks.rotate_secret(endpoint.id, **options).signing_secret)

    def signers():
        openai_client.webhooks.test(endpoint.id, event_type="batch.completed")
        request, found = receiver.received[-1], []
        for number, secret in enumerate(secrets):
            try:
                openai_client.webhooks.verify_signature(
                    request.body, request.headers, secret=secret
                )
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


def test_a_delivery_is_tried_ten_times_over_three_days_and_can_then_be_replayed(
    client, queue, receivers, deliver
):
    receiver, waits, tries_left = receivers(status=500), [], []
    end_a_job(client, webhook_url=receiver.url)
    deliver()
    while (delivery := delivery_log(client)[0])["status"] == "pending":
        waits.append(delivery["next_attempt_at"] - delivery["attempts"][-1]["at"])
        tries_left.append(delivery["attempts_left"])
        queue.let_time_pass("webhook_deliveries", "due_at", 2 * DAY)
        deliver()
    assert [attempt["status_code"] for attempt in delivery["attempts"]] == [500] * 10
    assert 2.3 * DAY < sum(waits) < 3.6 * DAY
    assert [*tries_left, delivery["attempts_left"]] == list(range(9, -1, -1))
    assert delivery_log(client, status="failed") == [delivery]
    assert delivery["next_attempt_at"] is None

    receiver.status = 200
    client.post(f"/v1/webhook_deliveries/{delivery['id']}/replay").raise_for_status()
    deliver()
    assert delivery_log(client)[0]["status"] == "delivered"
    sent = [(request.headers["webhook-id"], request.body) for request in receiver.received]
    assert sent == [(delivery["event_id"], sent[0][1])] * 11


def test_an_https_receiver_gets_its_event_only_if_its_certificate_is_trusted(
    client, queue, sender, receivers, lease_due, tmp_path, monkeypatch
):
    authority = new_certificate(tmp_path, "authority", "DNS:authority.invalid")
    certificates = [
        new_certificate(tmp_path, "trusted", signer=authority),
        new_certificate(tmp_path, "untrusted"),
    ]
    trusted, untrusted = (receivers(tls=server_context(each)) for each in certificates)
    for receiver in (trusted, untrusted):
        end_a_job(client, webhook_url=receiver.url)
    # A sender reads the trusted certificates when it is made.
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    deliverer = Deliverer(queue.database, WebhookSender(sender.guard, sender.timeout))
    for lease in lease_due():
        deliverer.deliver(lease)

    refused, delivered = delivery_log(client)
    assert (delivered["status"], refused["status"]) == ("delivered", "pending")
    assert "CERTIFICATE_VERIFY_FAILED" in refused["attempts"][0]["error"]
    assert [request.event["type"] for request in trusted.received] == ["job.cancelled"]
    assert untrusted.received == []


def test_retry_after_is_honoured(client, receivers, deliver, lease_due):
    end_a_job(client, webhook_url=receivers(status=429, headers={"Retry-After": "7200"}).url)
    start = time.time()
    deliver()
    assert start + 7199 < delivery_log(client)[0]["next_attempt_at"] < time.time() + 7201
    assert lease_due() == []


def test_410_disables_an_endpoint_until_it_is_enabled_again(
    client, openai_client, receivers, deliver
):
    receiver = receivers(status=410)
    endpoint = register(openai_client, receiver, "job.cancelled")
    for _ in range(2):
        end_a_job(client)
        deliver()
    (delivery,) = delivery_log(client)
    assert delivery["status"] == "failed"
    assert openai_client.webhooks.retrieve(endpoint.id).enabled is False
    replay = f"/v1/webhook_deliveries/{delivery['id']}/replay"
    assert client.post(replay).json()["error"]["code"] == "webhook_endpoint_disabled"

    replacement = receivers()
    assert openai_client.webhooks.update(endpoint.id, url=replacement.url).enabled
    client.post(replay).raise_for_status()
    deliver()
    assert (len(receiver.received), len(replacement.received)) == (1, 1)


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_a_task_that_is_repeated_or_late_sends_nothing(
    client, queue, receivers, deliver, lease_due
):
    receiver = receivers()
    end_a_job(client, webhook_url=receiver.url)
    # A lease is known by its end, so two that are taken within a millisecond must differ in length.
    lost = lease_due(seconds=30)
    assert (len(lost), lease_due()) == (1, [])
    queue.let_time_pass("webhook_deliveries", "leased_until", 61)
    second = lease_due()
    deliver(lost)
    assert receiver.received == []
    deliver(second * 2)
    assert len(receiver.received) == 1


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_receivers_that_hang_leave_delivery_slots_for_the_others(client, lease_due, monkeypatch):
    monkeypatch.setattr(task_scheduler, "DELIVERIES_AT_ONCE", 12)
    monkeypatch.setattr(task_scheduler, "PER_RECEIVER", 3)
    taken = []
    # Deliveries are leased but never sent, so each keeps counting against the two limits above, as
    # if its receiver hung.
    for port in range(1, 6):
        for path in range(5):
            end_a_job(client, webhook_url=f"http://127.0.0.1:{port}/{path}")
        taken.append(len(lease_due()))
    assert taken == [3, 3, 1, 1, 1]


def test_a_private_destination_is_refused_by_every_route(client, openai_client, receivers):
    url, endpoint = "http://192.168.0.1/", register(openai_client, receivers(), "job.failed")
    for response in (
        client.post_job(chat(), webhook_url=url),
        client.post("/v1/webhook_endpoints", json={"url": url, "event_types": ["job.failed"]}),
        client.post(f"/v1/webhook_endpoints/{endpoint.id}", json={"url": url}),
    ):
        assert response.status_code == 400
        assert "--webhook-allow" in response.json()["error"]["message"]
