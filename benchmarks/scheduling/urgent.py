"""Times short high-priority jobs on an idle service and behind over 10,000 low-priority jobs."""

import random
import statistics
import time
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from benchmarks.scheduling.traced_service import (
    TracedService,
    load_backlog,
    traced_service,
    unique_bodies,
)
from benchmarks.workload import Body
from gpu_worker.engine.options import CPU_LIMITS
from jobs.model.job import DEFAULT_TENANT, Priority

ONE_TOKEN_WORDS = [" the", " river", " water", " stone", " night", " wheel", " down", " heavy"]
PROMPT_TOKENS, ANSWER_TOKENS = 32, 16
PERIOD_SECONDS, PAIRS, FURTHER_JOBS = 10, 15, 45


class JobTiming(NamedTuple):
    job_id: str
    sent_at: float
    seconds: float


def p95(values: Iterable[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def measure(bodies: list[Body]) -> Body:
    generator = random.Random(0)
    with traced_service("--model", bodies[0]["model"]) as service:

        def run_after(seconds: float) -> JobTiming:
            time.sleep(seconds)
            return _run_high_job(
                service, "".join(generator.choices(ONE_TOKEN_WORDS, k=PROMPT_TOKENS))
            )

        idle = [run_after(0.3) for _ in range(21)][1:]
        load_backlog(
            service.database, DEFAULT_TENANT, Priority.LOW, islice(unique_bodies(bodies), 15_000)
        )
        time.sleep(6 * PERIOD_SECONDS)
        start, loaded = time.time(), []
        # Periods with and without a high-priority job alternate, to compare their throughput.
        for pair in range(1, PAIRS + 1):
            loaded.append(run_after(generator.uniform(1, 6)))
            time.sleep(start + pair * 2 * PERIOD_SECONDS - time.time())
        loaded += [run_after(generator.uniform(1, 2)) for _ in range(FURTHER_JOBS)]
        steps = service.steps()
    first_token = {job_id: step.ended_at for step in steps for job_id in step.first_token_job_ids}
    full = [
        s.seconds for s in steps if s.ended_at > start and s.computed_tokens == CPU_LIMITS.tokens
    ]
    # These are the backlog's tokens in the periods with a high-priority job, and in those without.
    tokens = [-PAIRS * (PROMPT_TOKENS + ANSWER_TOKENS), 0]
    for step in steps:
        if 0 <= (period := int((step.ended_at - start) // PERIOD_SECONDS)) < 2 * PAIRS:
            tokens[period % 2] += step.computed_tokens
    figures = {
        "idle_first_token_s": statistics.median(first_token[t.job_id] - t.sent_at for t in idle),
        "idle_total_s": statistics.median(t.seconds for t in idle),
        "full_step_s": statistics.median(full),
        "p95_first_token_s": p95(first_token[t.job_id] - t.sent_at for t in loaded),
        "p95_total_s": p95(t.seconds for t in loaded),
        "median_running": statistics.median(s.running for s in steps if s.ended_at > start),
        "throughput_lost": 1 - tokens[0] / tokens[1],
    }
    return {name: round(value, 3) for name, value in figures.items()}


def _run_high_job(service: TracedService, prompt: str) -> JobTiming:
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    request = {"endpoint": "/v1/completions", "body": body, "priority": "high"}
    sent_at = time.time()
    job = service.client.post("/v1/jobs", json=request).raise_for_status().json()
    job = service.client.get(f"/v1/jobs/{job['id']}?wait=60").raise_for_status().json()
    if job["result"]["usage"]["total_tokens"] != PROMPT_TOKENS + ANSWER_TOKENS:
        raise RuntimeError(f"The job has another length: {job}")
    return JobTiming(job["id"], sent_at, time.time() - sent_at)
