"""Times `GET /v1/usage` as the number of completed jobs grows. The worker runs no model."""

import argparse
import json
import statistics
import time

from benchmarks.batches.no_op import MODEL
from benchmarks.cluster import running
from benchmarks.service import run_batch

READS = 200
BODY = {"messages": [{"role": "user", "content": "Hello"}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", required=True, help="A server to make a database on")
    parser.add_argument("--broker-url", required=True)
    arguments, done = parser.parse_args(), 0
    with running(arguments.database_url, arguments.broker_url, MODEL) as cluster:
        cluster.start("worker", "benchmarks.batches.no_op")
        for total in (1000, 30_000, 300_000):
            run_batch(cluster.client, [BODY] * (total - done), "/v1/chat/completions")
            done, times = total, []
            time.sleep(5)  # The monitor adds up the last results meanwhile.
            for _ in range(READS):
                start = time.perf_counter()
                rows = cluster.client.get("/v1/usage").raise_for_status().json()["data"]
                times.append(time.perf_counter() - start)
            figures = {"counted": sum(row["jobs"] for row in rows), "jobs": total}
            print(
                json.dumps(figures | {"ms": round(1000 * statistics.median(times), 2)}), flush=True
            )


if __name__ == "__main__":
    main()
