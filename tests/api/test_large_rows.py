"""Rows of megabytes are read, sent and written a few at a time."""

import contextlib
import json
import math
import threading
from collections import Counter

import httpx
import psycopg
import pytest
import sqlalchemy as sa

from jobs.batches.output import read_file
from jobs.db import groups
from jobs.db.database import Database
from jobs.db.tables.files import files
from jobs.ingest.validation import _duplicate_custom_ids
from jobs.metrics.journal import EndedJob, append_ended
from jobs.model.attempt import Checkpoint, Delta, Outcome
from jobs.model.errors import DatabaseUnavailable
from jobs.model.job import Tier
from jobs.model.limits import GROUP_BYTES
from jobs.queue.cache import ResponseCache
from jobs.queue.store import JobFilter
from tests.support.api_client import chat
from tests.support.batches import ids_of, line, numbered
from tests.support.events import events_of, text_in
from tests.support.scraping import scrape

pytestmark = pytest.mark.stacks("embedded", long=["redis"])

# Two such rows fill a group, and all five would fill more than two.
LARGE, COUNT = "x" * (GROUP_BYTES // 2), 5


class RowTraffic:
    """Records the bytes that each statement fetches, and how many jobs it changes."""

    def __init__(self):
        self.bytes_read, self.jobs_changed = Counter(), [0]

    def record(self, cursor, statement, **_):
        def count(row):
            self.bytes_read[cursor] += sum(len(v) for v in row if isinstance(v, str | bytes))
            return row

        if not isinstance(cursor, psycopg.Cursor):
            cursor.row_factory = lambda _, row: count(row)
        elif result := cursor.pgresult:
            for row in range(result.ntuples):
                count([result.get_value(row, column) for column in range(result.nfields)])
        if statement.startswith(("UPDATE jobs", "DELETE FROM jobs")):
            self.jobs_changed.append(cursor.rowcount)

    @property
    def largest_read(self):
        return max(self.bytes_read.values())


@contextlib.contextmanager
def traffic_of(database):
    traffic, engine = RowTraffic(), database._backend.engine
    sa.event.listen(engine, "after_cursor_execute", traffic.record, named=True)
    yield traffic
    sa.event.remove(engine, "after_cursor_execute", traffic.record)


@contextlib.contextmanager
def in_groups(database):
    """Check that no statement in the block reads or changes more than two large rows."""
    with traffic_of(database) as traffic:
        yield traffic
    assert traffic.largest_read < 3 * len(LARGE)
    assert max(traffic.jobs_changed) <= 2


def finish_all(queue, tier=Tier.LOW, **ending):
    for _ in range(COUNT):
        worker, claims = queue.take(COUNT, tier)
        worker.finish([Outcome(claim.attempt, **ending) for claim in claims])


@pytest.fixture
def large_output(batches, queue):
    batch = batches.create(numbered(COUNT))
    queue.step_batches()
    finish_all(queue, result={"text": LARGE})
    return batches.now(batch)


@pytest.mark.stacks("embedded", "redis")
def test_a_large_output_is_downloaded_paged_listed_and_erased_in_groups(
    client, queue, large_output
):
    content, results = f"/v1/files/{large_output.output_file_id}", f"/v1/batches/{large_output.id}"
    with in_groups(queue.database):
        whole = client.get(f"{content}/content").content
        part = client.get(f"{content}/content", headers={"Range": "bytes=3000000-9000000"}).content
        first = client.get(f"{results}/results", params={"limit": 4}).json()
        last = client.get(f"{results}/results", params={"after": first["next_cursor"]}).json()
        listed = client.get("/v1/jobs", params={"batch_id": large_output.id, "limit": 4}).json()
        client.delete(content).raise_for_status()
        queue.erase_expired()
    lines = [json.loads(text) for text in whole.splitlines()]
    assert ids_of(lines) == ids_of(numbered(COUNT))
    assert part == whole[3_000_000:9_000_001]
    assert (len(first["data"]), first["has_more"], first["done"]) == (4, True, False)
    assert (len(last["data"]), last["has_more"], last["done"]) == (1, False, True)
    assert sorted(first["data"] + last["data"], key=lambda each: each["id"]) == lines
    job_ids = [each["response"]["request_id"] for each in lines[:0:-1]]
    assert [job["id"] for job in listed["data"]] == job_ids
    assert [listed[name] for name in ("first_id", "last_id", "has_more")] == [*job_ids[::3], True]
    assert all(job["result"] == {"text": LARGE} for job in listed["data"])
    assert queue.count_rows("jobs") == [0]


@pytest.mark.parametrize("groups_before_outage", [0, 1])
def test_a_page_that_an_outage_interrupts_never_looks_whole(
    client, large_output, monkeypatch, groups_before_outage
):
    read, allowed = groups.GroupQuery.read, iter(range(groups_before_outage))

    def read_until_outage(*arguments):
        if next(allowed, None) is None:
            raise DatabaseUnavailable("The database is down")
        return read(*arguments)

    monkeypatch.setattr(groups.GroupQuery, "read", read_until_outage)
    if groups_before_outage:
        with pytest.raises(httpx.RemoteProtocolError):
            client.get(f"/v1/batches/{large_output.id}/results")
    else:
        assert client.get(f"/v1/batches/{large_output.id}/results").status_code == 503


@pytest.mark.parametrize("result", [{"text": "é NaN", "logprob": -math.inf}, {"text": "é"}, None])
def test_a_listed_job_equals_the_job_itself(client, queue, result):
    job = client.submit(chat(), metadata={"result": "null"})
    worker, (claim,) = queue.take(1, Tier.NORMAL)
    worker.finish(
        [Outcome(claim.attempt, result, None if result else {"code": "c", "message": "m"})]
    )
    assert client.get("/v1/jobs").json()["data"] == [client.job(job)]


def test_a_list_of_files_with_long_names_is_read_in_groups(client, queue):
    for _ in range(COUNT):
        client.post("/v1/files", data={"purpose": "batch"}, files={"file": b"{}"})
    # A few very long names stand for the 10,000 long names that one page may hold.
    with queue.database.write() as connection:
        connection.execute(files.update().values(filename=LARGE))
    with in_groups(queue.database):
        page = client.get("/v1/files", params={"order": "asc"}).json()
    ids = [file["id"] for file in page["data"]]
    assert (len(ids), ids, page["has_more"]) == (COUNT, sorted(set(ids)), False)


def test_large_lines_are_cancelled_and_retried_in_groups(client, batches, queue):
    batch = batches.create([line(n, LARGE) for n in range(COUNT)])
    queue.step_batches()
    client.post(f"/v1/batches/{batch.id}/cancel")
    with in_groups(queue.database):
        queue.step_batches()
        retry = client.post(f"/v1/batches/{batch.id}/retry", json={}).raise_for_status().json()
        queue.step_batches()
    assert batches.now(batch).request_counts.failed == COUNT
    assert client.get(f"/v1/batches/{retry['id']}").json()["request_counts"]["total"] == COUNT


def test_large_requests_are_read_in_groups_to_find_the_cut_off_lines(batches, queue):
    bodies = [{"prompt": LARGE, "max_tokens": n % 2, "echo": True} for n in range(COUNT)]
    lines = [{"custom_id": n, "body": body} for n, body in enumerate(bodies)]
    batch = batches.create(lines, endpoint="/v1/completions")
    queue.step_batches()
    worker, claims = queue.add_worker(slots=64), []
    for _ in range(COUNT):
        queue.dispatcher.top_up()
        claims += worker.claim(
            [job.id for job in queue.store.page("default", 9, None, JobFilter(batch))]
        )
    with traffic_of(queue.database) as traffic:
        worker.finish(
            [Outcome(c.attempt, {"choices": [{"finish_reason": "length"}]}) for c in claims]
        )
    assert traffic.largest_read < 3 * len(LARGE)
    assert (batches.now(batch).status, batches.now(batch).cut_off["count"]) == ("completed", 2)


def test_the_cache_copies_large_results_in_groups(queue):
    def submit_all():
        return [queue.submit(body=chat(str(n)), cache=True) for n in range(COUNT)]

    sources, waiting = submit_all(), submit_all()
    queue.add_worker(slots=64)
    queue.dispatcher.top_up()
    worker = queue.add_worker()
    worker.finish([Outcome(c.attempt, {"text": LARGE}) for c in worker.claim(sources)])
    with queue.database.read() as connection:
        digests = dict(connection.exec_driver_sql("SELECT id, digest FROM jobs").all())
    cache = ResponseCache(queue.database, queue.signals)
    with in_groups(queue.database):
        assert cache.answer("tiny", {job_id: digests[job_id] for job_id in waiting}) == set(waiting)
    assert all(queue.job(job_id).result["text"] == LARGE for job_id in waiting)


def test_large_jobs_are_erased_in_groups(queue):
    for _ in range(COUNT):
        queue.store.cancel("default", queue.submit(body=chat(LARGE)))
    with in_groups(queue.database):
        queue.erase_expired(older_than=-1)
    assert queue.count_rows("jobs") == [0]


def test_a_stream_reads_large_deltas_in_groups_and_its_result_once(client, queue):
    job = client.submit(chat(stream=True))
    worker, (claim,) = queue.take(1, Tier.NORMAL)
    content, checkpoint = {"delta": {"content": LARGE}}, Checkpoint("fp_1", 7, [])
    worker.save_deltas({claim.attempt: [Delta(n + 1, content, checkpoint) for n in range(COUNT)]})
    worker.finish([Outcome(claim.attempt, {"text": LARGE})])
    with (
        in_groups(queue.database) as traffic,
        client.stream("GET", f"/v1/jobs/{job['id']}/events") as response,
    ):
        assert text_in(events_of(response)) == LARGE * COUNT
    assert traffic.bytes_read.total() // len(LARGE) == COUNT + 1


def test_a_result_is_not_read_unless_it_is_sent(client, queue):
    body = {"input": "Hello", "background": True}
    path = f"/v1/responses/{client.post('/v1/responses', json=body).json()['id']}"
    finish_all(queue, Tier.NORMAL, result={"status": "completed", "text": LARGE})
    with traffic_of(queue.database) as traffic:
        client.get(f"{path}/input_items").raise_for_status()
        client.get(f"{path.replace('responses/resp', 'jobs/job')}/request").raise_for_status()
        client.delete(path).raise_for_status()
    assert traffic.largest_read < len(LARGE)


def test_the_monitor_reads_large_journal_entries_in_groups(client, queue):
    with queue.database.write() as connection:
        for _ in range(COUNT):
            append_ended(connection, [EndedJob("tiny", 2, "cancelled", usage=[LARGE])])
    with in_groups(queue.database):
        queue.monitor.take_snapshot()
    assert scrape(client)("jobs_ended_total") == COUNT


@pytest.mark.parametrize(
    "search",
    [
        lambda database, batch_id: _duplicate_custom_ids(database, batch_id, 10),
        lambda database, batch_id: list(read_file(database, batch_id, is_errors=False)),
    ],
    ids=["validation", "download"],
)
@pytest.mark.stacks("redis")
def test_the_deadline_of_a_search_grows_with_its_batch(
    batches, queue, database_url, monkeypatch, search
):
    batch = batches.create(numbered(100))
    queue.step_batches()
    monkeypatch.setattr(groups, "ROWS_PER_TIMEOUT", 1)
    with (
        contextlib.closing(Database(database_url, timeout=0.3)) as database,
        psycopg.connect(database_url) as blocker,
    ):
        # The lock makes the search as slow as a large batch would.
        blocker.execute("LOCK TABLE jobs")
        (unlocking := threading.Timer(0.6, blocker.rollback)).start()
        assert search(database, batch.id) == []
        unlocking.join()
