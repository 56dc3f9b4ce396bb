"""Measures fairness between tenants.

The first case times how long one tenant's 10 jobs wait behind another tenant's 100,000. The second
gives two busy tenants weights of 3 and 1, and compares the tokens that each is served.
"""

import statistics
import time
from collections import Counter
from itertools import islice

from benchmarks.scheduling.traced_service import load_backlog, traced_service, unique_bodies
from benchmarks.workload import Body
from jobs.db.tables.jobs import jobs
from jobs.model.job import Priority
from jobs.tenants.keys import Keys
from jobs.tenants.store import Tenants

SETTLE_SECONDS, MEASURE_SECONDS = 60, 120


def measure(bodies: list[Body]) -> Body:
    with traced_service("--model", bodies[0]["model"]) as service:
        database, source = service.database, unique_bodies(bodies)
        load_backlog(database, "many", Priority.NORMAL, islice(source, 100_000))
        time.sleep(SETTLE_SECONDS)
        headers, start = {"Authorization": f"Bearer {Keys(database).create('few')}"}, time.time()
        for body in islice(source, 10):
            service.client.post("/v1/jobs", json={"body": body}, headers=headers).raise_for_status()
        time.sleep(SETTLE_SECONDS)
        delays = [job.started_at - job.created_at for job in service.jobs(jobs.c.tenant == "few")]
        durations = [j.finished_at - j.started_at for j in service.jobs(jobs.c.finished_at > start)]

        # Answers for the tenant "heavy" may stop before `max_tokens`, so the service overestimates
        # their cost. Its weight of 3 should still get it three times the tokens of "many".
        open_ended = (body | {"max_tokens": 256, "ignore_eos": False} for body in source)
        Tenants(database).change("heavy", weight=3)
        load_backlog(database, "heavy", Priority.NORMAL, islice(open_ended, 10_000))
        time.sleep(2 * SETTLE_SECONDS + MEASURE_SECONDS)
        steps = service.steps(time.time() - MEASURE_SECONDS)
    tokens = sum((Counter(step.tokens_by_tenant) for step in steps), Counter[str]())
    return {
        "longest_wait_of_the_few_s": round(max(delays), 1),
        "mean_job_s": round(statistics.mean(durations), 1),
        "tokens_at_3_to_1": round(tokens["heavy"] / tokens["many"], 2),
    }
