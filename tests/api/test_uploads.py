"""The Uploads API, which receives a file in parts, through the openai client."""

import gzip
import hashlib
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from jobs.db.tables.files import CHUNK_BYTES
from jobs.files import multipart_uploads
from jobs.model.errors import Refusal
from tests.support.batches import CHAT, jsonl, numbered

pytestmark = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])

FORM = {"filename": "in.jsonl", "mime_type": "text/jsonl", "purpose": "batch"}
TABLES = ("files", "file_chunks")


@pytest.fixture
def uploads(openai_client):
    return openai_client.uploads


def begin(uploads, *pieces, **options):
    """Create an upload and add the pieces in parallel. Return its id and the ids of its parts."""
    upload = uploads.create(bytes=sum(map(len, pieces)), **FORM, **options)
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda piece: uploads.parts.create(upload.id, data=piece), pieces[::-1])
        return upload.id, [part.id for part in parts][::-1]


def code_of(action, *arguments, **options):
    with pytest.raises(openai.APIStatusError) as refusal:
        action(*arguments, **options)
    assert refusal.value.status_code < 500
    return refusal.value.code


def test_parts_of_any_size_and_order_are_joined_into_a_file(uploads, openai_client, queue):
    pieces = [random.Random(n).randbytes(n) for n in (3, CHUNK_BYTES - 3, 0, CHUNK_BYTES + 5, 9)]
    content, expiry = b"".join(pieces), {"anchor": "created_at", "seconds": 7200}
    upload_id, part_ids = begin(uploads, *pieces, expires_after=expiry)
    uploads.parts.create(upload_id, data=b"This part is not used.")
    assert list(openai_client.files.list()) == []
    done = uploads.complete(upload_id, part_ids=part_ids, md5=hashlib.md5(content).hexdigest())
    assert (done.status, done.expires_at) == ("completed", done.created_at + 3600)
    assert (done.file.bytes, done.file.filename) == (len(content), "in.jsonl")
    assert done.file.expires_at == done.file.created_at + 7200
    queue.erase_expired()
    assert (list(openai_client.files.list()), queue.count_rows(*TABLES)) == ([done.file], [1, 3])
    assert openai_client.files.content(done.file.id).read() == content


def test_a_gzip_file_that_the_client_uploads_in_chunks_runs(uploads, openai_client, queue):
    upload = partial(uploads.upload_file_chunked, part_size=100, **FORM)
    content = gzip.compress(jsonl(numbered(3)))
    file = upload(file=content, bytes=len(content)).file
    openai_client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    queue.step_batches()
    assert len(queue.answer(3)) == 3
    assert code_of(upload, file=content[:-1], bytes=len(content) - 1) == "invalid_gzip"


def test_a_refused_completion_loses_no_part(uploads, openai_client, queue):
    upload_id, (first, second) = begin(uploads, b"ab", b"cd")
    _, (foreign,) = begin(uploads, b"cd")
    md5 = hashlib.md5(b"abcd").hexdigest()
    for request, code in [
        ({"part_ids": [first]}, "size_mismatch"),
        ({"part_ids": [first, first]}, "invalid_value"),
        ({"part_ids": [first, foreign]}, "invalid_value"),
        ({"part_ids": [first, "\0"]}, "invalid_value"),
        ({"part_ids": [first, second], "md5": "xyz"}, "invalid_value"),
        ({"part_ids": [second, first], "md5": md5}, "checksum_mismatch"),
    ]:
        assert code_of(uploads.complete, upload_id, **request) == code
    queue.erase_expired()
    assert queue.count_rows(*TABLES) == [3, 3]
    file = uploads.complete(upload_id, part_ids=[first, second], md5=md5.upper()).file
    assert openai_client.files.content(file.id).read() == b"abcd"


def test_repeated_requests_store_one_upload_one_part_and_one_file(uploads, queue):
    key = {"extra_headers": {"Idempotency-Key": "k"}}
    (upload_id,) = {uploads.create(bytes=2, **FORM, **key).id for _ in range(2)}
    with ThreadPoolExecutor(4) as pool:
        add = partial(uploads.parts.create, data=b"ab", **key)
        (part_id,) = {part.id for part in pool.map(add, [upload_id] * 4)}
        complete = partial(uploads.complete, part_ids=[part_id])
        (file_id,) = {done.file.id for done in pool.map(complete, [upload_id] * 4)}
    queue.erase_expired()
    assert (complete(upload_id).file.id, queue.count_rows(*TABLES)) == (file_id, [1, 1])
    assert code_of(uploads.complete, upload_id, part_ids=[]) == "upload_not_pending"
    assert code_of(uploads.cancel, upload_id) == "upload_not_pending"


def test_a_cancelled_or_expired_upload_takes_nothing_more_and_is_erased(uploads, queue, service):
    def assert_has_ended(upload_id, part_ids):
        assert code_of(uploads.parts.create, upload_id, data=b"a") == "upload_not_pending"
        assert code_of(uploads.complete, upload_id, part_ids=part_ids) == "upload_not_pending"
        queue.erase_expired()

    cancelled, expired = begin(uploads, b"a"), begin(uploads, b"b")
    late_part = service.uploads.begin_part(upload := service.uploads.get("default", cancelled[0]))
    assert [uploads.cancel(upload.id).status for _ in range(2)] == ["cancelled"] * 2
    with pytest.raises(Refusal, match="is cancelled"):
        service.uploads.finish_part(upload, late_part, None)
    assert_has_ended(*cancelled)
    assert queue.count_rows("file_chunks") == [1]
    for table in ("uploads", "files"):
        queue.let_time_pass(table, "expires_at", 3601)
    assert_has_ended(*expired)
    assert queue.count_rows("uploads", *TABLES) == [2, 0, 0]
    queue.erase_expired(older_than=0)
    assert queue.count_rows("uploads") == [0]


def test_an_upload_cannot_store_more_than_its_limits(uploads, queue, monkeypatch):
    assert code_of(uploads.create, bytes=10**30, **FORM) == "file_too_large"
    assert code_of(uploads.create, bytes=-1, **FORM) == "invalid_value"
    assert code_of(uploads.create, bytes=1, **FORM | {"purpose": "vision"}) == "invalid_value"
    add = partial(uploads.parts.create, uploads.create(bytes=2, **FORM).id)
    assert code_of(add, data=b"abc") == "file_too_large"
    for _ in range(multipart_uploads.MAX_COPIES):
        add(data=b"ab")
    assert code_of(add, data=b"a") == "too_many_parts"
    monkeypatch.setattr(multipart_uploads, "MAX_PARTS", 3)
    assert code_of(add, data=b"") == "too_many_parts"
    assert queue.count_rows(*TABLES) == [3, 3]
