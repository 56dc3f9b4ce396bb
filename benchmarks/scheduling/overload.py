"""Measures load shedding when jobs with deadlines arrive at three times the service's capacity."""

import random
import statistics
import time
from itertools import islice

from benchmarks.scheduling.traced_service import (
    TracedService,
    load_backlog,
    traced_service,
    unique_bodies,
)
from benchmarks.workload import Body
from jobs.db.tables.jobs import jobs
from jobs.model.job import DEFAULT_TENANT, Priority

EXPIRES_IN = 30
SETTLE_SECONDS, MEASURE_SECONDS = 60, 120


def measure(bodies: list[Body]) -> Body:
    options, generator = ("--model", bodies[0]["model"]), random.Random(0)
    with traced_service(*options) as service:
        backlog = islice(unique_bodies(bodies), 10_000)
        load_backlog(service.database, DEFAULT_TENANT, Priority.NORMAL, backlog)
        time.sleep(SETTLE_SECONDS + MEASURE_SECONDS)
        peak_jobs, peak_tokens = _recent_throughput(service)
    with traced_service(*options) as service:
        start, due, retry_after = time.time(), 0.0, []
        for body in unique_bodies(bodies):
            due += generator.expovariate(3 * peak_jobs)
            if due > SETTLE_SECONDS + MEASURE_SECONDS:
                break
            time.sleep(max(0, start + due - time.time()))
            response = service.client.post(
                "/v1/jobs", json={"body": body, "expires_in": EXPIRES_IN}
            )
            if response.status_code == 429:
                retry_after.append(int(response.headers["Retry-After"]))
            else:
                response.raise_for_status()
        jobs_per_s, tokens_per_s = _recent_throughput(service)
        time.sleep(EXPIRES_IN + 2)
        accepted = service.jobs()
    waits = [job.started_at - job.created_at for job in accepted if job.started_at]
    return {
        "peak_jobs_per_s": round(peak_jobs, 2),
        "offered_jobs_per_s": round((len(accepted) + len(retry_after)) / due, 2),
        "completed_jobs_per_s": round(jobs_per_s, 2),
        "completed_tokens_over_peak": round(tokens_per_s / peak_tokens, 3),
        "accepted": len(accepted),
        "started_in_time": sum(wait <= EXPIRES_IN for wait in waits),
        "median_wait_s": round(statistics.median(waits), 1),
        "longest_wait_s": round(max(waits), 1),
        "median_retry_after_s": statistics.median(retry_after),
    }


def _recent_throughput(service: TracedService) -> tuple[float, float]:
    """Return the jobs and the tokens completed per second over the last `MEASURE_SECONDS`."""
    done = service.jobs(jobs.c.finished_at > time.time() - MEASURE_SECONDS)
    tokens = [job.result["usage"]["total_tokens"] for job in done if job.result]
    return len(tokens) / MEASURE_SECONDS, sum(tokens) / MEASURE_SECONDS
