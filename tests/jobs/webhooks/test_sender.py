"""Tests of the webhook sender, against loopback receivers and with a stub DNS resolver."""

import base64
import ssl
import subprocess
import threading
import time
from email.utils import formatdate

from jobs.webhooks.guard import AddressGuard
from jobs.webhooks.sender import EventPayload, Reply, WebhookSender, retry_after
from tests.support.servers import program

EVENT = EventPayload("evt_1", "job.completed", 0, "job_1")


def send(url, allowed=("127.0.0.1",), timeout=60):
    sender = WebhookSender(AddressGuard(allowed, resolver=lambda _: ["127.0.0.1"]), timeout)
    return sender.send(url, EVENT, ["secret"])


def test_the_sender_connects_to_the_address_that_the_guard_checked(receivers):
    receiver = receivers()
    assert send(f"http://me:p%40ss@a.invalid:{receiver.port}/p?q=1") == Reply(204)
    (request,) = receiver.received
    assert (request.path, request.headers["host"]) == ("/p?q=1", f"a.invalid:{receiver.port}")
    assert base64.b64decode(request.headers["authorization"].split()[1]) == b"me:p@ss"


def test_a_refused_address_gets_no_connection(receivers):
    receiver = receivers()
    assert "--webhook-allow" in send(f"http://a.invalid:{receiver.port}/", allowed=()).error
    assert receiver.received == []


def test_neither_a_redirect_nor_a_proxy_is_followed(receivers, monkeypatch):
    elsewhere = receivers()
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    assert send(receivers(status=307, headers={"Location": elsewhere.url}).url) == Reply(307)
    assert elsewhere.received == []


def trickling(receiver, start):
    """Make the receiver send a status line, `start`, and then single bytes. Return its URL."""

    def trickle(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)
        for _ in range(2000):
            handler.wfile.write(b"a")
            time.sleep(0.05)

    receiver.answer = trickle
    return receiver.url


def test_endless_headers_do_not_block_the_sender(receivers):
    assert "--webhook-timeout" in send(trickling(receivers(), b""), timeout=0.5).error


def test_an_endless_body_does_not_block_the_sender(receivers):
    assert send(trickling(receivers(), b"\r\n")) == Reply(200)


def test_a_hanging_dns_lookup_does_not_block_the_sender():
    released = threading.Event()

    def hang(_):
        released.wait(60)
        return []

    sender = WebhookSender(AddressGuard(resolver=hang), timeout=0.1)
    reply = sender.send("http://a.invalid/", EVENT, ["s"])
    released.set()
    assert "--webhook-timeout" in reply.error


def test_the_certificate_must_match_the_host_name(receivers, tmp_path, monkeypatch):
    pem = tmp_path / "a.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=DNS:a.invalid"
    command = [program("openssl"), *options.split(), "-keyout", pem, "-out", pem]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    port = receivers(tls=tls).port
    assert "CERTIFICATE_VERIFY_FAILED" in send(f"https://a.invalid:{port}/").error
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    assert send(f"https://a.invalid:{port}/") == Reply(204)
    assert "mismatch" in send(f"https://b.invalid:{port}/").error


def test_retry_after_is_seconds_or_a_date():
    assert [retry_after(header) for header in ("120", "", "soon", "²")] == [120, 0, 0, 0]
    assert 3000 < retry_after(formatdate(time.time() + 3600, usegmt=True)) <= 3600
