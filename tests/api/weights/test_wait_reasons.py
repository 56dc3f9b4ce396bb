"""Every wait shows its reason."""

import pytest

from jobs.queue.fleet import WorkerStatus
from tests.support.api_client import chat
from tests.support.batch_paths import drain, lines_of, reason_of
from tests.support.batches import numbered
from tests.support.queue import MODEL, SPARE

pytestmark = [pytest.mark.stacks("embedded", "redis"), pytest.mark.usefixtures("fresh_counts")]


def test_a_model_that_a_restart_left_out_is_shown_with_its_reason_and_its_batch_can_move(
    client, queue, start, command
):
    batch = start(numbered(7))
    queue.fleet.reset(keep_models=[SPARE])
    spare = queue.add_worker(model=SPARE)
    queue.monitor.take_snapshot()
    assert "tiny   low       no      7" in command("queues", "list")
    (low,) = [q for q in client.get("/v1/queues").json()["data"] if q["depth"]]
    assert low["wait_reason"]["code"] == reason_of(client, batch) == "no_worker"
    row = command("models", "list").splitlines()[2]
    assert row.split() == ["tiny", "dropped", "-", "-", "-", "0", "7", "no_worker"]
    assert "no_worker" in command("batches")
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [SPARE]
    assert client.post_job(chat(model=MODEL)).status_code == 404

    command("move", batch.rpartition("/")[2], SPARE)
    queue.settle()
    assert drain(queue, spare, model=SPARE) == 7
    moved = client.get(batch).json()
    assert (moved["status"], moved["model"]) == ("completed", SPARE)
    assert {job["model"] for job in lines_of(client, batch)} == {SPARE}
    assert len(command("models", "list").splitlines()) == 2


def test_every_wait_shows_its_reason(client, queue, start, command):
    batch, job_id = start(numbered(9)), client.submit(chat(), priority="low")["id"]

    def reasons():
        listed = client.get("/v1/jobs").json()["data"][0]["wait_reason"]
        assert listed == client.get(f"/v1/jobs/{job_id}").json()["wait_reason"]
        return reason_of(client, batch), (listed or {}).get("code")

    assert reasons() == ("no_worker", "no_worker")
    assert "Waiting: No worker is ready to run tiny." in command("status", job_id)
    queue.fleet.heartbeat("worker_1", WorkerStatus(MODEL, 0, unready_reason="No file"), 600)
    assert "has failed to load" in command("status", job_id)
    queue.fleet.heartbeat("worker_1", WorkerStatus(MODEL, 0, is_standby=True), 600)
    assert reasons() == ("not_loaded", "not_loaded")
    queue.add_worker(slots=8)
    assert reasons() == (None, None)
    client.post("/v1/queues/pause", json={"priority": "low"})
    assert reasons() == ("paused", "paused")
    client.post("/v1/queues/resume")
    client.post(batch, json={"paused": True})
    assert reasons() == ("paused", None)
    client.post(batch, json={"paused": False})
    queue.tenants.change("default", max_running=2)
    assert reasons() == (None, None)
    queue.dispatcher.top_up()
    assert reasons() == ("capped", "capped")
