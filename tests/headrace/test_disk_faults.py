"""Tests of real processes whose database is on a full disk, or cannot be reached."""

import os

import pytest

from tests.support.api_client import Client, chat
from tests.support.servers import PostgreSQL, free_port
from tests.support.small_disk import MB, small_disk
from tests.support.upstream import ScriptedServer
from tests.support.waiting import eventually

pytestmark = pytest.mark.long


def test_serve_restarts_on_a_full_disk_and_recovers_after_a_deletion(headrace):
    with small_disk(200 * MB) as disk, ScriptedServer() as upstream:
        command = "serve", "--port", 0, "--data-dir", disk.path, "--model", f"m={upstream.url}"
        client = (server := headrace(*command)).client()
        form = {"data": {"purpose": "batch"}, "files": {"file": bytes(60 * MB)}}
        file = client.post("/v1/files", **form).raise_for_status().json()
        client.post("/v1/queues/pause", json={}).raise_for_status()
        job = client.submit(chat())
        for end in ("kill", "stop"):
            disk.fill()
            getattr(server, end)()
            disk.fill()
            server = headrace(*command)
            client = Client(server.port())
            assert client.get("/readyz").json()["error"]["code"] == "disk_full"
        client.post("/v1/queues/resume", json={}).raise_for_status()
        client.delete(f"/v1/files/{file['id']}").raise_for_status()
        assert client.ended(job)["status"] == "completed"
        eventually(lambda: client.is_ready() and disk.free > 40 * MB)


@pytest.mark.stacks("redis")
def test_the_health_port_says_when_the_database_is_full_or_down(headrace, broker):
    def says(text):
        return eventually(lambda: text in (r := probe.get("/readyz")).text and r.is_error)

    with small_disk(100 * MB) as disk, PostgreSQL() as server:
        server.create_tablespace("small", disk)
        url = server.new_database("template1 TABLESPACE small")
        assert headrace("migrate", "--database-url", url).wait() == 0
        cluster = "--database-url", url, "--broker-url", broker.url
        headrace("tasks", *cluster, "--health-port", port := free_port())
        client, probe = headrace("api", "--port", 0, *cluster).client(), Client(port)
        eventually(probe.is_ready)

        disk.fill()
        form = {"data": {"purpose": "batch"}, "files": {"file": os.urandom(MB)}}
        assert client.post("/v1/files", **form).status_code == 503
        says("disk_full")
        disk.release()
        eventually(lambda: probe.is_ready() and client.is_ready())
        server.stop()
        says("database_unavailable")
        assert probe.get("/healthz").is_success
