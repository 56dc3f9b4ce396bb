"""The Files API: upload, listing, download, deletion and expiry."""

import random
import socket
from unittest.mock import Mock

import openai
import pytest

from jobs.batches import output
from jobs.db.tables.files import CHUNK_BYTES
from jobs.files import upload
from jobs.files.content import ContentGone
from jobs.model.limits import Limits
from tests.support.batches import line, numbered
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])

TABLES = ("files", "file_chunks")
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PURPOSE = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FILE = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ntext\r\n'
END = b"--b--\r\n"


def upload_file(openai_client, content=b"text", name="in.jsonl", **options):
    return openai_client.files.create(file=(name, content), **{"purpose": "batch"} | options)


def test_a_file_comes_back_byte_for_byte(openai_client):
    for size in (0, 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 7):
        content = random.Random(size).randbytes(size)
        file = upload_file(openai_client, content, "données 🙂.jsonl")
        assert (file.bytes, file.filename, file.status) == (size, "données 🙂.jsonl", "processed")
        assert openai_client.files.retrieve(file.id) == file
        assert openai_client.files.content(file.id).read() == content


def get_range(client, file_id, span, **headers):
    return client.get(f"/v1/files/{file_id}/content", headers={"Range": span, **headers})


def test_a_download_takes_a_range(client, openai_client):
    content = random.Random(0).randbytes(size := CHUNK_BYTES + 7)
    file_id = upload_file(openai_client, content).id
    for span, first, last in [
        ("0-0", 0, 0),
        (f"{CHUNK_BYTES - 2}-{CHUNK_BYTES + 2}", CHUNK_BYTES - 2, CHUNK_BYTES + 2),
        (f"{CHUNK_BYTES}-", CHUNK_BYTES, size - 1),
        (f"5-{10**30}", 5, size - 1),
        ("-3", size - 3, size - 1),
        (f"-{10**30}", 0, size - 1),
    ]:
        response = get_range(client, file_id, f"bytes={span}")
        assert (response.status_code, response.content) == (206, content[first : last + 1])
        assert response.headers["Content-Range"] == f"bytes {first}-{last}/{size}"
    for span in (f"bytes={size}-", f"bytes={10**30}-", "bytes=-0"):
        response = get_range(client, file_id, span)
        assert (response.status_code, response.headers["Content-Range"]) == (416, f"bytes */{size}")
    for span in ("bytes=5-2", "bytes=-", "lines=1-2", "bytes=0-1,4-5"):
        response = get_range(client, file_id, span)
        assert (response.status_code, response.content) == (200, content)
    assert response.headers["Accept-Ranges"] == "bytes"
    for validator, status in [(response.headers["ETag"], 206), ('"other"', 200)]:
        response = get_range(client, file_id, "bytes=1-2", **{"If-Range": validator})
        assert response.status_code == status


def test_a_range_of_a_batchs_file_renders_no_line_before_it(client, batches, queue, monkeypatch):
    monkeypatch.setattr(output, "SKIP_STEPS", (3, 1))
    monkeypatch.setattr(output, "LINES_AT_ONCE", 2)
    batch = batches.create([line(f"é{n}", temperature=n % 2 * 9) for n in range(16)])
    queue.step_batches()
    queue.answer(8)
    batch = batches.now(batch)
    file_ids = batch.output_file_id, batch.error_file_id
    wholes = {id_: client.get(f"/v1/files/{id_}/content").content for id_ in file_ids}

    def assert_ranges_match():
        for file_id, whole in wholes.items():
            third_end = len(b"".join(whole.splitlines(True)[:3]))
            for start in (1, third_end - 1, third_end, len(whole) - 700):
                part = get_range(client, file_id, f"bytes={start}-{start + 800}").content
                assert part == whole[start : start + 801]

    assert_ranges_match()
    with monkeypatch.context() as counting:
        counting.setattr(output, "render", render := Mock(wraps=output.render))
        assert get_range(client, file_ids[0], "bytes=-9").content == wholes[file_ids[0]][-9:]
        assert render.call_count == 1
    # An earlier release stored no sizes with the lines that it ended.
    with queue.database.write() as connection:
        connection.exec_driver_sql("UPDATE jobs SET line_bytes = NULL WHERE end_number IN (2, 15)")
    assert_ranges_match()


def test_a_range_of_a_file_that_is_being_erased_gives_no_wrong_bytes(batches, queue, service):
    batch = batches.create(numbered(3))
    queue.step_batches()
    queue.answer(3)
    file = service.files.get("default", batches.now(batch).output_file_id)
    content = service.files.content(file, range(5, 10))
    service.files.delete("default", file.id)
    with pytest.raises(ContentGone):
        next(content)


def test_the_file_list_is_paginated_in_either_order(openai_client):
    files = [upload_file(openai_client) for _ in range(5)]
    assert list(openai_client.files.list(limit=2)) == files[::-1]
    assert list(openai_client.files.list(limit=2, order="asc", purpose="batch")) == files
    assert list(openai_client.files.list(purpose="batch_output")) == []


def test_a_deleted_file_is_hidden_at_once_and_then_erased(openai_client, queue):
    kept, deleted = upload_file(openai_client), upload_file(openai_client)
    assert openai_client.files.delete(deleted.id).deleted
    for action in (
        openai_client.files.retrieve,
        openai_client.files.content,
        openai_client.files.delete,
    ):
        with pytest.raises(openai.NotFoundError):
            action(deleted.id)
    assert list(openai_client.files.list()) == [kept]
    queue.erase_expired()
    assert queue.count_rows(*TABLES) == [1, 1]


def test_a_file_can_be_given_an_expiry_time(openai_client):
    file = upload_file(openai_client, expires_after={"anchor": "created_at", "seconds": 3600})
    assert file.expires_at == file.created_at + 3600


def test_a_batch_outlives_its_input_file(openai_client, batches, queue):
    batch = batches.create(numbered(3))
    openai_client.files.delete(batch.input_file_id)
    queue.erase_expired()
    queue.step_batches()
    queue.erase_expired()
    assert len(queue.answer(3)) == 3
    assert queue.count_rows("file_chunks") == [0]


def test_an_upload_sent_again_with_its_key_is_stored_once(openai_client, queue):
    key = {"extra_headers": {"Idempotency-Key": "k"}}
    first = upload_file(openai_client, **key)
    assert upload_file(openai_client, **key) == first
    with pytest.raises(openai.ConflictError):
        upload_file(openai_client, b"other", **key)
    assert queue.count_rows(*TABLES) == [1, 1]
    openai_client.files.delete(first.id)
    assert upload_file(openai_client, **key).id != first.id


def test_the_purpose_may_follow_the_file(client):
    assert client.post("/v1/files", content=FILE + PURPOSE + END, headers=FORM).json()["bytes"] == 4


@pytest.mark.parametrize("limits", [Limits(max_file_bytes=CHUNK_BYTES + 1)], ids=[""])
def test_a_refused_upload_names_its_cause_and_leaves_nothing(client, openai_client, queue):
    large = FILE.replace(b"text", bytes(CHUNK_BYTES + 2))
    for content, headers, words in [
        (b"{}", {}, "multipart/form-data"),
        (b"nonsense", FORM, "cannot be read"),
        (PURPOSE + FILE, FORM, "before its last boundary"),
        (PURPOSE + END, FORM, "file is required"),
        (FILE + END, FORM, "purpose is required"),
        (PURPOSE.replace(b"batch", b"vision") + FILE + END, FORM, "should be 'batch'"),
        (PURPOSE + FILE + FILE + END, FORM, "'file' twice"),
        (PURPOSE.replace(b"batch", bytes(70_000)) + END, FORM, "a field named file"),
        (PURPOSE + large + END, FORM, "--max-file-bytes"),
        (iter([PURPOSE, large, END]), FORM, "--max-file-bytes"),
    ]:
        response = client.post("/v1/files", content=content, headers=headers)
        assert response.is_client_error
        assert words in response.json()["error"]["message"]
    assert queue.count_rows(*TABLES) == [0, 0]
    assert upload_file(openai_client, bytes(CHUNK_BYTES + 1)).bytes == CHUNK_BYTES + 1


def test_an_interrupted_upload_leaves_nothing(client, openai_client, queue):
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/files HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9000000\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
            + (PURPOSE + FILE + bytes(3 * CHUNK_BYTES))
        )
        eventually(lambda: queue.count_rows(*TABLES) == [1, 3])
        assert list(openai_client.files.list()) == []
    eventually(lambda: queue.count_rows(*TABLES) == [0, 0])


def test_the_upload_of_a_process_that_died_is_erased(queue):
    upload.Upload(queue.database, "default").append(b"x")
    queue.erase_expired()
    assert queue.count_rows(*TABLES) == [1, 1]
    queue.let_time_pass("files", "expires_at", upload.STALLED_SECONDS + 1)
    queue.erase_expired()
    assert queue.count_rows(*TABLES) == [0, 0]


def test_a_file_whose_commit_got_no_reply_is_not_discarded(service):
    stored = service.files.begin_upload("default")
    stored.append(b"content")
    file = stored.commit({"expires_at": None}, None)
    stored.discard()
    kept = service.files.get("default", file.id)
    assert list(service.files.content(kept, range(7))) == [b"content"]
