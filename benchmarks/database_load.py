"""Measures the load on PostgreSQL while 1, 4 and 16 workers with no-op engines drain a batch.

PostgreSQL must run on this machine. Nothing else may be using PostgreSQL or the Redis database.
"""

import argparse
import contextlib
import json
import time
from itertools import pairwise
from typing import Any, NamedTuple

import psutil
import psycopg

from benchmarks.batches import no_op
from benchmarks.batches.round_trip import ENDPOINT, lines
from benchmarks.cluster import Cluster, running

IDLE_SECONDS = 10


class DatabaseCounters(NamedTuple):
    seconds: float
    cpu_seconds: float
    commits: float
    wal_bytes: float

    def since(self, earlier: "DatabaseCounters") -> "DatabaseCounters":
        return DatabaseCounters(*(now - then for now, then in zip(self, earlier, strict=True)))


def cpu_seconds(connection: psycopg.Connection[Any]) -> float:
    """Return the CPU time used by all of PostgreSQL's processes, including those that exited."""
    server, total = psutil.Process(connection.info.backend_pid).parent(), 0.0
    assert server
    for process in (server, *server.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def counters(connection: psycopg.Connection[Any]) -> DatabaseCounters:
    query = "SELECT txid_current(), pg_current_wal_lsn() - '0/0'"
    commits, wal_bytes = connection.execute(query).fetchall()[0]
    return DatabaseCounters(time.perf_counter(), cpu_seconds(connection), commits, float(wal_bytes))


def measure(cluster: Cluster, workers: int, count: int) -> dict[str, float]:
    client = cluster.client
    for number in range(workers):
        cluster.start(f"worker {number}", no_op.__name__)
    while len(client.get("/v1/workers").json()["data"]) < workers:
        time.sleep(0.5)
    # Pausing the queues lets the batch's upload and validation be measured before any job runs.
    client.post("/v1/queues/pause").raise_for_status()
    with psycopg.connect(cluster.database_url, autocommit=True) as connection:
        marks = [counters(connection)]
        time.sleep(IDLE_SECONDS)
        marks.append(counters(connection))
        upload = {"file": b"".join(lines(count))}
        file = client.post("/v1/files", data={"purpose": "batch"}, files=upload).json()
        batch = client.post(
            "/v1/batches", json={"input_file_id": file["id"], "endpoint": ENDPOINT}
        ).json()
        while client.get(f"/v1/batches/{batch['id']}").json()["status"] == "validating":
            time.sleep(0.25)
        marks.append(counters(connection))
        client.post("/v1/queues/resume").raise_for_status()
        while batch["status"] != "completed":
            batch = client.get(f"/v1/batches/{batch['id']}?wait=60").json()
        marks.append(counters(connection))
        (connections,) = connection.execute(
            "SELECT sum(numbackends) FROM pg_stat_database"
        ).fetchall()[0]
    idle, ingest, drain = (end.since(start) for start, end in pairwise(marks))
    return {
        "workers": workers,
        "jobs_per_s": round(batch["request_counts"]["completed"] / drain.seconds),
        "database_cores": round(drain.cpu_seconds / drain.seconds, 2),
        "cpu_us_a_job": round(drain.cpu_seconds / count * 1e6),
        "ingest_cpu_us_a_job": round(ingest.cpu_seconds / count * 1e6),
        "commits_per_s": round(drain.commits / drain.seconds),
        "wal_bytes_a_job": round((ingest.wal_bytes + drain.wal_bytes) / count),
        "idle_database_cores": round(idle.cpu_seconds / idle.seconds, 3),
        "connections": int(connections),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", required=True, help="postgresql://…")
    parser.add_argument("--broker-url", required=True, help="redis://…")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--lines", type=int, default=50_000)
    arguments = parser.parse_args()
    for workers in arguments.workers:
        with running(arguments.database_url, arguments.broker_url, no_op.MODEL) as cluster:
            print(json.dumps(measure(cluster, workers, arguments.lines)), flush=True)


if __name__ == "__main__":
    main()
