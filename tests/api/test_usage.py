"""Usage by tenant, model and day, and the history behind the dashboard's charts."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from jobs.metrics.journal import MetricsBuffer
from jobs.metrics.series import COMPUTED
from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.tenants.keys import Keys
from tests.support.api_client import Client, chat
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded", "redis")

NOON = datetime(2027, 1, 31, 12, tzinfo=UTC)


def usage_of(client, **wanted):
    rows = client.get("/v1/usage", params=wanted).raise_for_status().json()["data"]
    return [tuple(row.values()) for row in rows]


def complete(queue, count, at, tenant="default", model=MODEL):
    """Complete jobs of 3 input tokens, 1 of them cached, and 2 output tokens, at the given time."""
    for _ in range(count):
        queue.submit(tenant, body=chat(model=model))
    worker = queue.add_worker(model=model)
    with queue.database.read() as connection:
        earlier = connection.scalar(sa.text("SELECT coalesce(max(id), 0) FROM journal"))
    queue.drain(worker, model=model)
    with queue.database.write() as connection:
        connection.exec_driver_sql(f"UPDATE journal SET at = {at.timestamp()} WHERE id > {earlier}")


def test_usage_is_exact_at_once_and_outlives_the_results(client, queue, command):
    complete(queue, 2, NOON)
    complete(queue, 1, NOON + timedelta(hours=12))
    complete(queue, 4, NOON, model=SPARE)
    client.cancel(client.submit(chat(model=MODEL)))
    expected = [
        ("default", SPARE, "2027-01-31", 4, 12, 4, 8),
        ("default", MODEL, "2027-01-31", 2, 6, 2, 4),
        ("default", MODEL, "2027-02-01", 1, 3, 1, 2),
    ]
    assert usage_of(client) == expected
    queue.monitor.take_snapshot()
    queue.erase_expired(older_than=-1)
    assert queue.count_rows("jobs", "journal") == [0, 0]
    assert usage_of(client) == expected
    complete(queue, 1, NOON + timedelta(hours=13))
    later = [("default", MODEL, "2027-02-01", 2, 6, 2, 4)]
    for _ in range(2):
        assert usage_of(client, since="2027-02-01") == later
        assert usage_of(client, until="2027-01-31", model=MODEL) == expected[1:2]
        queue.monitor.take_snapshot()
    assert command("usage", "--json")["data"][0]["input_tokens"] == 12
    lines = command("usage", "--since", "2027-02-01").splitlines()
    assert lines[1].split() == ["2027-02-01", "default", MODEL, "2", "6", "2", "4"]
    assert client.get("/v1/usage?since=yesterday").json()["error"]["param"] == "since"


def test_a_batchs_lines_and_cached_answers_count_as_their_results_say(client, queue):
    queue.add_batch(3)
    worker = queue.add_worker()
    queue.drain(worker, Tier.LOW)
    for _ in range(2):
        client.submit(chat(), cache=True)
        queue.drain(worker)
    assert [sum(row[n] for row in usage_of(client)) for n in range(3, 7)] == [5, 15, 7, 10]


@pytest.mark.parametrize("is_added_up", [False, True])
def test_a_tenant_sees_its_own_usage_and_an_admin_all(client, queue, is_added_up):
    complete(queue, 1, NOON, "acme")
    complete(queue, 2, NOON, "rival")
    if is_added_up:
        queue.monitor.take_snapshot()
    keys, port = Keys(queue.database), client.base_url.port
    user, admin = (Client(port, keys.create("acme", is_admin=each)) for each in (False, True))
    assert [row[0] for row in usage_of(user)] == ["acme"]
    assert user.get("/v1/usage", params={"tenant": "rival"}).status_code == 403
    assert [row[0] for row in usage_of(admin)] == ["acme", "rival"]
    assert [row[3] for row in usage_of(admin, tenant="rival")] == [2]


def test_reading_usage_reads_no_job(client, queue):
    complete(queue, 1, NOON)
    statements = []
    engine = queue.database._backend.engine
    sa.event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    assert usage_of(client)
    assert any("daily_usage" in statement for statement in statements)
    assert not any("FROM jobs" in statement or "batches" in statement for statement in statements)


def test_the_history_has_what_happened_when_it_happened_and_forgets_old_steps(client, queue):
    for _ in range(5):
        queue.submit()
    worker, claims = queue.take(3, Tier.NORMAL)
    queue.let_time_pass("jobs", "created_at", 50)
    worker.finish([Outcome(claim.attempt, {"usage": {}}) for claim in claims[:2]])
    worker.finish([Outcome(claims[2].attempt, error={"code": "worker_error", "message": "No."})])
    with (metrics := MetricsBuffer(queue.database)).writing() as totals:
        totals.count(COMPUTED, MODEL, by=600)
    metrics.flush()
    with queue.database.write() as connection:
        connection.exec_driver_sql("UPDATE journal SET at = (SELECT min(at) FROM journal) - 1000")
    queue.monitor.take_snapshot()
    for span, step in (("hour", 10), ("day", 300)):
        history = client.get("/v1/history", params={"span": span}).json()
        then, now = history["data"]
        assert history["step_seconds"] == step
        assert now["at"] - then["at"] >= 900
        rates = {"tokens_per_second": 600 / step, "jobs_per_second": round(2 / step, 3)}
        assert then["models"] == {MODEL: rates | {"failed": 1, "depth": None}}
        assert then["latency"]["normal"]["p50_seconds"] == pytest.approx(50, rel=0.1)
        assert (now["models"][MODEL]["depth"], now["latency"]) == (2, {})
    queue.let_time_pass("history", "starts_at", 7200)
    queue.monitor.take_snapshot()
    assert queue.count_rows("history") == [1 + 3]
