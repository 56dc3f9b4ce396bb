"""Sends jobs at one rate, on a schedule that no slow answer can hold up."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from headrace.bench.curve import Point
from headrace.client import Busy, ServiceClient
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

SENDERS = 64
WORDS = "the mill wheel turns when water from a river runs down its narrow channel all night"


@dataclass(frozen=True)
class LoadGenerator:
    client: ServiceClient
    model: str | None
    prompt_words: int
    max_tokens: int
    patience: float  # seconds after the last is sent

    def time_one(self) -> float:
        """On its own. Raises ConfigurationError if it does not complete."""
        job, _ = self._send(time.monotonic())
        if job is None or (job := self._ended(job, time.monotonic() + self.patience))["error"]:
            cause = job["error"]["message"] if job else "The service is too busy."
            raise ConfigurationError(f"The first job failed. {cause}")
        if job["status"] != "completed":
            raise ConfigurationError(
                f"The first job did not end in {self.patience:g} s; is there a worker?"
            )
        return float(job["finished_at"] - job["created_at"])

    def measure(self, rate: float, seconds: float) -> Point:
        """Given their number, Poisson arrivals are spread evenly at random."""
        sent_at = sorted(random.uniform(0, seconds) for _ in range(max(1, round(rate * seconds))))
        start, sending, jobs = time.monotonic(), [], []
        with ThreadPoolExecutor(SENDERS) as senders:
            try:
                for offset in sent_at:
                    time.sleep(max(0, start + offset - time.monotonic()))
                    sending.append(senders.submit(self._send, start + offset))
                deadline = start + seconds + self.patience
                for job, lateness in (future.result() for future in sending):
                    jobs.append((job and self._ended(job, deadline), lateness))
            finally:  # after Ctrl-C too, nothing is left in the queue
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
        """The job, unless it was shed, and how long after `due` the service had it."""
        text = " ".join(random.choices(WORDS.split(), k=self.prompt_words))
        body = {"model": self.model, "messages": [{"role": "user", "content": text}]}
        request = {"body": body | {"max_tokens": self.max_tokens, "ignore_eos": True}}
        try:
            return self.client.post("/v1/jobs", request), time.monotonic() - due
        except Busy:
            return None, 0

    def _ended(self, job: Json, deadline: float) -> Json:
        while not job["finished_at"]:
            if (left := deadline - time.monotonic()) <= 0:
                return self.client.post(f"/v1/jobs/{job['id']}/cancel", {})
            job = self.client.get(f"/v1/jobs/{job['id']}", wait=min(left, 60))
        return job
