"""Measures the memory (PSS) of a worker and its engine, when idle and after a workload.

The sizes of the weights and of the cached KV pages are printed for comparison. Any other options
are passed to `headrace worker`.
"""

import argparse
import json
from pathlib import Path

import psutil

from benchmarks.cluster import running
from benchmarks.service import run
from benchmarks.workload import WARM_UP, read_bodies
from gpu_worker.runtime.model_source import ModelSource

MIB, PAGE_TOKENS = 2**20, 16


def pss_mib(pid: int) -> int:
    family = [worker := psutil.Process(pid), *worker.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family) // MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="A batch file of at most 100 requests")
    parser.add_argument("--database-url", required=True, help="A server to make a database on")
    parser.add_argument("--broker-url", required=True)
    arguments, options = parser.parse_known_args()
    bodies = read_bodies(arguments.workload)
    model = bodies[0]["model"]
    with running(arguments.database_url, arguments.broker_url, model) as cluster:
        cluster.start("worker", "headrace", "worker", "--model", model, *options)
        worker = cluster.processes["worker"].pid
        run(cluster.client, [WARM_UP])
        idle = pss_mib(worker)
        run(cluster.client, bodies)
        after = pss_mib(worker)
        jobs = cluster.client.get("/v1/jobs", params={"limit": 100}).json()["data"]

    # This import loads torch, so it comes after the measurements. PSS divides a shared library
    # among the processes that map it, so loading torch here earlier would lower the worker's PSS.
    from gpu_worker.engine.config.reader import read_spec

    spec = read_spec(ModelSource.parse(model).fetch(read_spec))
    usages = (job["result"]["usage"] for job in jobs)
    computed = (u["total_tokens"] - u["prompt_tokens_details"]["cached_tokens"] for u in usages)
    # Only full KV cache pages stay cached, so each job's tokens are rounded down to whole pages.
    cached = sum(tokens // PAGE_TOKENS * PAGE_TOKENS for tokens in computed)
    result = {
        "idle": idle,
        "after": after,
        "weights_in_16_bits": 2 * spec.num_parameters // MIB,
        "kv_pages_in_16_bits": 2 * cached * spec.kv_values_per_token // MIB,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
