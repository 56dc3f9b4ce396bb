"""Measures PostgreSQL's CPU time for each line of a batch, while a transaction holds a snapshot.

PostgreSQL must run on this machine. Nothing else may be using PostgreSQL or the Redis database.
"""

import argparse
import json
import time
from itertools import pairwise

import psycopg

from benchmarks.batches import no_op
from benchmarks.batches.round_trip import ENDPOINT, lines
from benchmarks.cluster import Cluster, running
from benchmarks.database_load import cpu_seconds

PARTS = 10
POLL_SECONDS = 0.25


def measure(cluster: Cluster, count: int) -> dict[str, object]:
    client = cluster.client
    cluster.start("worker", no_op.__name__)
    # The queues stay paused until the file is ingested, so that only the drain is measured.
    client.post("/v1/queues/pause").raise_for_status()
    with (
        psycopg.connect(cluster.database_url) as snapshot,
        psycopg.connect(cluster.database_url, autocommit=True) as connection,
    ):
        snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        upload = {"file": b"".join(lines(count))}
        file = client.post("/v1/files", data={"purpose": "batch"}, files=upload).json()
        request = {"input_file_id": file["id"], "endpoint": ENDPOINT}
        path = f"/v1/batches/{client.post('/v1/batches', json=request).json()['id']}"
        while client.get(path).json()["status"] == "validating":
            time.sleep(POLL_SECONDS)
        marks = [(0, cpu_seconds(connection), time.perf_counter())]
        client.post("/v1/queues/resume").raise_for_status()
        while len(marks) <= PARTS:
            done = client.get(path, params={"wait": POLL_SECONDS}).json()["request_counts"]
            if done["completed"] >= count * len(marks) / PARTS:
                marks.append((done["completed"], cpu_seconds(connection), time.perf_counter()))
    parts = [[after - before for before, after in zip(*p, strict=True)] for p in pairwise(marks)]
    costs = [round(cpu / num_lines * 1e6) for num_lines, cpu, _ in parts]
    return {
        "cpu_us_a_line_by_tenth": costs,
        "last_over_first": round(costs[-1] / costs[0], 2),
        "lines_per_s_by_tenth": [round(num_lines / seconds) for num_lines, _, seconds in parts],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", required=True, help="postgresql://…")
    parser.add_argument("--broker-url", required=True, help="redis://…")
    parser.add_argument("--lines", type=int, default=200_000)
    arguments = parser.parse_args()
    with running(arguments.database_url, arguments.broker_url, no_op.MODEL) as cluster:
        print(json.dumps(measure(cluster, arguments.lines)))


if __name__ == "__main__":
    main()
