"""An open-loop load generator: jobs are sent on a schedule, without waiting for earlier results."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from headrace.bench.curve import Point
from headrace.client import ServiceClient, TooManyRequestsError
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

SENDER_THREADS = 64
WORDS = "the mill wheel turns when water from a river runs down its narrow channel all night"


@dataclass(frozen=True)
class LoadGenerator:
    client: ServiceClient
    model: str | None
    prompt_words: int
    max_tokens: int
    # Jobs that have not ended this many seconds after the sending period are cancelled.
    timeout: float

    def time_one_job(self) -> float:
        """Send one job alone and return its latency. Raise ConfigurationError if it fails."""
        job, _ = self._send(time.monotonic())
        if job is None:
            raise ConfigurationError("The first job failed. The service is too busy.")
        job = self._wait_for_end(job, time.monotonic() + self.timeout)
        if job["error"]:
            raise ConfigurationError(f"The first job failed. {job['error']['message']}")
        if job["status"] != "completed":
            raise ConfigurationError(
                f"The first job did not end in {self.timeout:g} s; is there a worker?"
            )
        return float(job["finished_at"] - job["created_at"])

    def measure(self, rate: float, seconds: float) -> Point:
        """Send jobs as a Poisson process at this rate, and return the measurements."""
        # Once their number is fixed, Poisson arrival times are uniformly distributed.
        sent_at = sorted(random.uniform(0, seconds) for _ in range(max(1, round(rate * seconds))))
        start, sending, jobs = time.monotonic(), [], []
        with ThreadPoolExecutor(SENDER_THREADS) as senders:
            try:
                for offset in sent_at:
                    time.sleep(max(0, start + offset - time.monotonic()))
                    sending.append(senders.submit(self._send, start + offset))
                deadline = start + seconds + self.timeout
                for job, lateness in (future.result() for future in sending):
                    jobs.append((job and self._wait_for_end(job, deadline), lateness))
            finally:
                # After Ctrl-C or an error, cancel the remaining jobs so that they do not run.
                for future in sending[len(jobs) :]:
                    if not future.exception() and (job := future.result()[0]):
                        self.client.post(f"/v1/jobs/{job['id']}/cancel", {})
        latencies = [
            late + job["finished_at"] - job["created_at"] if job and job["result"] else math.inf
            for job, late in jobs
        ]
        usages = (job["result"]["usage"] for job, _ in jobs if job and job["result"])
        return Point.of(sent_at, latencies, sum(u["completion_tokens"] for u in usages), seconds)

    def _send(self, due: float) -> tuple[Json | None, float]:
        """Submit a job. Return it and the seconds from `due` to acceptance, or (None, 0) on 429."""
        text = " ".join(random.choices(WORDS.split(), k=self.prompt_words))
        body = {"model": self.model, "messages": [{"role": "user", "content": text}]}
        request = {"body": body | {"max_tokens": self.max_tokens, "ignore_eos": True}}
        try:
            return self.client.post("/v1/jobs", request), time.monotonic() - due
        except TooManyRequestsError:
            return None, 0

    def _wait_for_end(self, job: Json, deadline: float) -> Json:
        """Return the job once it has ended. Cancel it if it has not ended by the deadline."""
        while not job["finished_at"]:
            if (left := deadline - time.monotonic()) <= 0:
                return self.client.post(f"/v1/jobs/{job['id']}/cancel", {})
            job = self.client.get(f"/v1/jobs/{job['id']}", wait=min(left, 60))
        return job
