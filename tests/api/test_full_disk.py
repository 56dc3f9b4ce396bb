"""Tests of the API and a worker on a small real disk, which holds either kind of database."""

import contextlib
import gzip
import http.client
import json
import os

import openai
import pytest

from gpu_worker.intake import Intake
from gpu_worker.runtime.base import Capacity
from jobs.background.task_scheduler import BATCHES_AT_ONCE, due_batches
from jobs.background.tasks import Tasks
from jobs.db.database import Database
from jobs.db.leases import lease_rows
from jobs.db.sqlite_disk import Disk
from jobs.db.tables.batches import BATCH
from jobs.model.attempt import Outcome
from jobs.model.errors import DiskFull
from jobs.model.job import Tier
from jobs.model.limits import Limits
from tests.support import disk_fixtures
from tests.support.api_client import chat
from tests.support.batches import jsonl, line
from tests.support.queue import MODEL
from tests.support.scraping import scrape
from tests.support.small_disk import MB
from tests.support.waiting import eventually

disk, database_url = disk_fixtures.disk, disk_fixtures.database_url

on_sqlite = pytest.mark.stacks("embedded")
on_postgresql = pytest.mark.stacks(long=["redis"])
on_both = pytest.mark.stacks("embedded", long=["redis"])


@pytest.fixture(autouse=True)
def maintain(queue):
    """Give the test a function that does the work of `tasks`, which has been done once already."""

    def maintain():
        queue.erase_expired()
        list(queue.database.space.maintain())

    maintain()
    return maintain


def noise(size):
    """Return text that PostgreSQL cannot compress."""
    return os.urandom(size // 2).hex()


def upload(client, size):
    return client.post("/v1/files", data={"purpose": "batch"}, files={"file": os.urandom(size)})


def upload_of_unknown_size(client, megabytes):
    def form():
        yield b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="in"\r\n\r\n'
        yield from [b"{" + os.urandom(MB - 1)] * megabytes
        yield b"\r\n--x--\r\n"

    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    return client.post("/v1/files", content=form(), headers=headers)


def is_disk_full(response):
    return response.status_code == 503 and response.json()["error"]["code"] == "disk_full"


def reports_full(client):
    is_full = is_disk_full(client.get("/readyz"))
    assert scrape(client)("disk_full") == is_full
    return is_full


def maintain_until_there_is_room(client, queue, maintain):
    # One round must do on SQLite. On PostgreSQL, a round skips a table that autovacuum has locked.
    seconds = 0 if queue.database.file else 20
    eventually(lambda: maintain() or not reports_full(client), seconds)


@on_both
@pytest.mark.parametrize("disk", [200 * MB], indirect=True)
def test_the_service_goes_on_after_an_upload_that_is_larger_than_the_disk(
    client, queue, disk, maintain
):
    kept = upload(client, 30 * MB).raise_for_status().json()
    before, rows = disk.used, queue.count_rows("files", "file_chunks")
    assert is_disk_full(upload_of_unknown_size(client, 210))
    maintain_until_there_is_room(client, queue, maintain)
    assert queue.count_rows("files", "file_chunks") == rows
    assert disk.used < before + 10 * MB
    client.submit(chat())
    client.delete(f"/v1/files/{kept['id']}").raise_for_status()
    upload(client, 30 * MB).raise_for_status()


@on_sqlite
def test_a_declared_size_that_cannot_fit_is_refused_before_anything_is_stored(
    client, openai_client, disk
):
    disk.fill(leave=15 * MB)
    size = (disk.path / "headrace.db").stat().st_size
    with pytest.raises(openai.InternalServerError, match="no room"):
        openai_client.files.create(file=("in.jsonl", bytes(20 * MB)), purpose="batch")
    with pytest.raises(openai.InternalServerError, match="no room"):
        openai_client.uploads.create(bytes=4 * MB, filename="in", mime_type="a/b", purpose="batch")
    assert (disk.path / "headrace.db").stat().st_size == size
    assert disk.free > 14 * MB
    assert not reports_full(client)


@on_sqlite
def test_a_client_that_asks_to_close_the_connection_still_gets_the_refusal(client, disk):
    disk.fill(leave=MB)
    headers = {"Content-Type": "multipart/form-data; boundary=x", "Connection": "close"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as raw:
        raw.request("POST", "/v1/files", bytes(40 * MB), headers)
        assert json.load(raw.getresponse())["error"]["code"] == "disk_full"


@on_sqlite
def test_accepted_jobs_run_in_the_reserve_and_workers_stop_before_it_is_gone(client, queue, disk):
    file = upload(client, 100).json()
    parts = {"bytes": 9, "filename": "in", "mime_type": "a/b", "purpose": "batch"}
    begun = client.post("/v1/uploads", json=parts).json()
    first = client.submit(chat(), headers={"Idempotency-Key": "k"})
    worker = queue.add_worker()
    intake = Intake(queue.broker, worker, MODEL, queue.clock)
    queue.clock.seconds_per_reading = 10
    queue.dispatcher.top_up()

    disk.fill(leave=2 * MB)
    assert intake.take(Capacity(1)) == []
    disk.release()
    disk.fill(leave=8 * MB)
    (claim,) = intake.take(Capacity(1))
    worker.finish([Outcome(claim.attempt, result={"text": noise(MB)})])
    assert client.submit(chat(), headers={"Idempotency-Key": "k"})["id"] == first["id"]
    assert client.job(first)["status"] == "completed"

    assert reports_full(client)
    assert 0 < scrape(client)("disk_free_bytes") < 8 * MB
    for response in (
        client.post_job(chat()),
        upload(client, 100),
        client.post("/v1/uploads", json=parts),
        client.post(f"/v1/uploads/{begun['id']}/parts", files={"data": b"x"}),
        client.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/responses"}),
    ):
        assert is_disk_full(response)
    disk.release()
    assert not reports_full(client)


@on_sqlite
def test_deleting_works_while_another_program_takes_every_byte(client, queue, disk, maintain):
    file, job = upload(client, 30 * MB).json(), client.submit(chat())
    maintain()
    for _ in range(200):
        disk.fill()
        queue.add_worker()
    assert reports_full(client)
    assert len(client.get(f"/v1/files/{file['id']}/content").content) == 30 * MB
    assert client.cancel(job)["status"] == "cancelled"
    for path in (f"/v1/jobs/{job['id']}", f"/v1/files/{file['id']}"):
        disk.fill()
        client.delete(path).raise_for_status()
    maintain()
    assert disk.free > 25 * MB
    assert not reports_full(client)
    maintain()
    assert (disk.path / "headrace.db.ballast").stat().st_size >= 5 * MB


@on_sqlite
def test_the_database_opens_on_a_disk_without_a_free_byte(client, queue, disk):
    job = client.submit(chat())
    queue.database.close()
    assert not (disk.path / "headrace.db-wal").exists()
    disk.fill()
    assert client.cancel(job)["status"] == "cancelled"


@on_sqlite
def test_a_result_that_does_not_fit_waits_and_blocks_no_other_write(client, queue, disk, maintain):
    file, job = upload(client, 20 * MB).json(), client.submit(chat())
    worker, (claim,) = queue.take(1, Tier.NORMAL)
    outcomes = [Outcome(claim.attempt, result={"text": noise(14 * MB)})]
    maintain()
    disk.fill(leave=12 * MB)
    for _ in range(3):
        with pytest.raises(DiskFull):
            worker.finish(outcomes)
    client.delete(f"/v1/files/{file['id']}").raise_for_status()
    maintain()
    worker.finish(outcomes)
    assert queue.job(job["id"]).status == "completed"


def stall_during_validation(queue, batches, disk):
    batch = batches.create([line(number, noise(MB // 10)) for number in range(150)])
    disk.fill(leave=(18 if queue.database.file else 8) * MB)
    with pytest.raises(DiskFull):
        queue.step_batches()
    assert batches.now(batch).status == "validating"
    return batch


@on_both
def test_a_batch_whose_lines_do_not_fit_waits_for_room(client, queue, batches, disk, maintain):
    batch = stall_during_validation(queue, batches, disk)
    assert reports_full(client)
    disk.release()
    maintain()
    queue.step_batches()
    assert batches.now(batch).request_counts.total == 150


@on_both
def test_cancelling_a_batch_that_waits_for_room_erases_its_lines(
    client, queue, batches, disk, maintain
):
    batch = stall_during_validation(queue, batches, disk)
    client.post(f"/v1/batches/{batch.id}/cancel").raise_for_status()
    queue.step_batches()
    assert [error.code for error in batches.now(batch).errors.data] == ["disk_full"]
    assert queue.count_rows("jobs") == [0]
    client.delete(f"/v1/files/{batch.input_file_id}").raise_for_status()
    maintain_until_there_is_room(client, queue, maintain)


@on_sqlite
def test_a_limit_that_does_not_show_as_free_space_is_noticed(client, disk, maintain, monkeypatch):
    monkeypatch.setattr(Disk, "free", 10**12)  # A quota leaves the disk's own figure as it is.
    file = upload(client, 20 * MB).json()
    disk.fill()
    assert is_disk_full(upload(client, 20 * MB))
    maintain()
    assert reports_full(client)
    client.delete(f"/v1/files/{file['id']}").raise_for_status()
    for _ in range(2):
        maintain()
    assert not reports_full(client)


@on_postgresql
def test_postgresql_finishes_and_deletes_on_a_full_disk_and_then_reuses_the_room(
    client, queue, disk, database_url, maintain
):
    # The second file keeps the first one's room from going back to the file system.
    file, _ = upload(client, 25 * MB).json(), upload(client, MB)
    running, waiting = client.submit(chat()), client.submit(chat())
    worker, (claim,) = queue.take(1, Tier.NORMAL)
    disk.fill()
    assert is_disk_full(client.post_job(chat(noise(MB))))
    maintain()
    assert reports_full(client)
    assert is_disk_full(client.post_job(chat()))
    with contextlib.closing(Database(database_url)) as other_process:
        assert not other_process.space.has_room_for_results()

    worker.finish([Outcome(claim.attempt, result={"text": noise(MB)})])
    assert client.job(running)["status"] == "completed"
    assert client.cancel(waiting)["status"] == "cancelled"
    client.delete(f"/v1/files/{file['id']}").raise_for_status()
    maintain_until_there_is_room(client, queue, maintain)
    upload(client, 24 * MB).raise_for_status()
    assert queue.count_rows("ballast") == [0]


@on_postgresql
def test_a_role_that_may_not_empty_the_ballast_does_without_it(database, database_url):
    with database.write() as connection:
        connection.exec_driver_sql("CREATE ROLE limited LOGIN; GRANT ALL ON leases TO limited")
    with contextlib.closing(Database(database_url.replace("headrace@", "limited@"))) as limited:
        limited.space.on_full()
        list(limited.space.maintain())
        assert limited.space.has_room()


@on_sqlite
def test_the_request_after_a_server_error_is_not_sent_on_the_closing_connection(client, service):
    service.files = None
    response = upload(client, 20 * MB)
    assert (response.status_code, response.headers["Connection"]) == (500, "close")
    assert client.get("/healthz").is_success


@on_sqlite
def test_a_batch_is_refused_if_its_file_expands_to_more_than_the_room(client, batches):
    content = gzip.compress(jsonl(line(number, "word " * 20_000) for number in range(800)))
    with pytest.raises(openai.InternalServerError, match="no room"):
        batches.create(content)
    assert not reports_full(client)


@on_sqlite
def test_batches_that_wait_for_room_leave_the_others_their_turn(queue, batches, disk, sender):
    waiting = [batches.create([line(1)]) for _ in range(BATCHES_AT_ONCE + 1)]
    disk.fill(leave=4 * MB)
    tasks = Tasks(queue.database, queue.signals, sender, Limits(), retention_seconds=86_400)
    for lease in lease_rows(queue.database, BATCH.table, due_batches(queue.database), 60):
        tasks.advance_batch(*lease)
    assert due_batches(queue.database)[0] == waiting[-1].id
