"""Kills a worker halfway through a job, and times how a new worker resumes the job.

The job decodes greedily in float32, so that its text can be compared with an undisturbed run's.
"""

import time

from benchmarks.cluster import Cluster
from benchmarks.workload import MODEL, WARM_UP, Body

BODY = WARM_UP | {"temperature": 0, "ignore_eos": True, "max_tokens": 800}
WORKER = ("headrace", "worker", "--model", MODEL, "--dtype", "float32")


def time_resume(cluster: Cluster) -> Body:
    client = cluster.client

    def submit() -> str:
        return str(client.post("/v1/jobs", json={"body": BODY}).raise_for_status().json()["id"])

    def wait_for_end(job_id: str) -> Body:
        while not (job := client.get(f"/v1/jobs/{job_id}?wait=60").json())["finished_at"]:
            pass
        return dict(job)

    cluster.start("first", *WORKER)
    undisturbed = wait_for_end(submit())
    whole_seconds = undisturbed["finished_at"] - undisturbed["started_at"]

    job_id = submit()
    time.sleep(whole_seconds / 2)
    cluster.processes["first"].kill()
    killed_at = time.time()
    cluster.start("second", *WORKER)
    job = wait_for_end(job_id)
    return {
        "undisturbed_seconds": round(whole_seconds, 1),
        "resumed_after_seconds": round(job["started_at"] - killed_at, 1),
        "rest_seconds": round(job["finished_at"] - job["started_at"], 1),
        "attempts": job["attempts"],
        "same_text": job["result"]["choices"] == undisturbed["result"]["choices"],
    }
