"""Times refusing oversized input, resuming a killed worker's job, and saving checkpoints.

The service runs with default settings. The benchmark creates and drops its own databases. Nothing
else may be using the broker.
"""

import argparse
import json
from pathlib import Path

from benchmarks.cluster import running
from benchmarks.reliability.refusals import time_refusals
from benchmarks.reliability.resume import time_resume
from benchmarks.service import run
from benchmarks.workload import MODEL, read_bodies


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability", description=__doc__)
    parser.add_argument("workload", type=Path, help="What runs while checkpoints are timed")
    parser.add_argument("--database-url", required=True, help="postgresql://…")
    parser.add_argument("--broker-url", required=True, help="redis://… or amqp://…")
    arguments = parser.parse_args()
    servers = arguments.database_url, arguments.broker_url
    with running(*servers, MODEL) as cluster:
        print(json.dumps(time_refusals(cluster)), flush=True)
    with running(*servers, MODEL) as cluster:
        print(json.dumps(time_resume(cluster)), flush=True)
    with running(*servers, MODEL) as cluster:
        cluster.start("worker", "benchmarks.reliability.timed_worker", "worker", "--model", MODEL)
        run(cluster.client, read_bodies(arguments.workload))


if __name__ == "__main__":
    main()
