"""Times batches of 1 KB lines from upload to download, with PostgreSQL and Celery baselines.

The benchmark creates and drops its own databases, and needs 8 GB of disk for a million lines.
Nothing else may be using the Redis database.
"""

import argparse
import json

from benchmarks.batches import no_op
from benchmarks.batches.bare_sql import time_bare_sql
from benchmarks.batches.plain_celery import time_celery
from benchmarks.batches.round_trip import time_round_trip
from benchmarks.cluster import running, scratch_database
from benchmarks.webhooks import time_webhooks

CELERY_TASKS = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches", description=__doc__)
    parser.add_argument("--database-url", required=True, help="postgresql://…")
    parser.add_argument("--broker-url", required=True, help="redis://…")
    parser.add_argument("--lines", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    server, broker = arguments.database_url, arguments.broker_url
    for count in arguments.lines:
        with scratch_database(server) as url:
            figures = time_bare_sql(url, count)
        with running(server, broker, no_op.MODEL) as cluster:
            cluster.start("worker", no_op.__name__)
            figures |= time_webhooks(cluster.client)
            print(json.dumps(time_round_trip(cluster, count) | figures), flush=True)
    print(json.dumps(time_celery(broker, CELERY_TASKS)))


if __name__ == "__main__":
    main()
