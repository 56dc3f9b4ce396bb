"""Measures how much longer a chat completion takes on an idle service than on the engine alone.

With `--database-url` and `--broker-url` the service is a cluster. Otherwise it is `headrace serve`.
"""

import argparse
import contextlib
import json
import random
import statistics
import time

import httpx

from benchmarks import cluster
from benchmarks.engine import BareEngine
from benchmarks.service import serving
from benchmarks.workload import MODEL
from gpu_worker.engine.options import EngineOptions

REQUESTS = 100


def compare(client: httpx.Client) -> None:
    bench, times = BareEngine(MODEL, EngineOptions()), []
    for number in range(REQUESTS):
        messages = [{"role": "user", "content": f"What follows {number}?"}]
        body = {"messages": messages, "max_tokens": 2, "temperature": 0, "ignore_eos": True}
        # A random pause keeps the requests from lining up with any polling interval.
        time.sleep(random.uniform(0.1, 0.2))
        start = time.perf_counter()
        client.post("/v1/chat/completions", json=body).raise_for_status()
        call = time.perf_counter() - start
        time.sleep(random.uniform(0.1, 0.2))
        engine, _ = bench.run([body])
        times.append((call, engine, call - engine))
    medians = (round(1000 * statistics.median(each), 1) for each in zip(*times, strict=True))
    print(json.dumps(dict(zip(("call_ms", "engine_ms", "added_ms"), medians, strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", help="A server to make a database on")
    parser.add_argument("--broker-url")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if arguments.database_url:
            running = cluster.running(arguments.database_url, arguments.broker_url, MODEL)
            service = stack.enter_context(running)
            service.start("worker", "headrace", "worker", "--model", MODEL)
            compare(service.client)
        else:
            compare(stack.enter_context(serving(["--model", MODEL])))


if __name__ == "__main__":
    main()
