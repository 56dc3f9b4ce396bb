"""Begins answers in background threads: validation, the template, tokenizing and schemas.

Each tier has a thread of its own, so a job never waits for one of a lower tier, and the jobs of a
tier stay in order. Python cannot stop a thread, so one that hangs is left behind and replaced.
"""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from itertools import cycle
from typing import Any, NamedTuple

from gpu_worker.runtime.engine_process import EngineGone
from gpu_worker.runtime.failures import failure_of
from gpu_worker.text import begin_answer
from gpu_worker.text.answer import Answer
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Attempt, Claim, Outcome
from jobs.model.bodies.base import FORMAT_FIELDS
from jobs.model.job import WORKER_ERROR, Json, Tier

log = logging.getLogger(__name__)

# A body of up to this size takes a few milliseconds, and is not worth a change of threads. Each
# value in it counts as VALUE_CHARACTERS, on top of its text.
MAX_INLINE_CHARACTERS, VALUE_CHARACTERS = 16_384, 16
# These fields may hold a schema or a pattern, which can take seconds even if it is short.
SCHEMA_FIELDS = (*FORMAT_FIELDS, "structured_outputs", "response_format", "text", "tools")
# A job that fetches images may wait for seconds, so such jobs have this many threads of their own.
FETCHING_THREADS = 8

# A job begins as an answer or as a failure. Only its attempt comes back if it must run elsewhere.
Begun = Answer | Outcome | Attempt


class PendingJob(NamedTuple):
    claim: Claim
    model: LoadedModel
    lane: int  # This is 0 for the main thread of the job's tier.
    future: Future[Begun]

    def finish(self, begun: Begun) -> bool:
        """Set the result, and say whether this call was the first to do so."""
        try:
            self.future.set_result(begun)
        except InvalidStateError:
            return False
        return True


class TierThread:
    """Begins one tier's jobs in order. Unlike an executor's thread, it never holds up an exit."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        self._on_done = on_done
        self._jobs: queue.SimpleQueue[PendingJob | None] = queue.SimpleQueue()
        # This is the job in hand, which may have been aborted since, and the time of its start.
        self._current: tuple[PendingJob, float] | None = None
        self._start_thread()

    def submit(self, job: PendingJob) -> None:
        self._jobs.put(job)

    def replace_if_hung(self, stall_seconds: float) -> None:
        if not (current := self._current):
            return
        job, started_at = current
        if time.monotonic() - started_at <= stall_seconds:
            return
        message = f"The worker could not prepare this job in {stall_seconds:g} seconds."
        if job.finish(Outcome(job.claim.attempt, error={"code": WORKER_ERROR, "message": message})):
            log.error(
                "Preprocessing the job %s has not ended in %g seconds (--stall-seconds); "
                "going on with a new thread",
                job.claim.attempt.job_id,
                stall_seconds,
            )
            self._current = None
            self._start_thread()

    def stop(self) -> None:
        self._jobs.put(None)

    def _start_thread(self) -> None:
        threading.Thread(target=self._run, name="preprocessor", daemon=True).start()

    def _run(self) -> None:
        while job := self._jobs.get():
            if job.future.set_running_or_notify_cancel():
                self._current = job, time.monotonic()
                if not job.finish(_begin(job.claim, job.model)):
                    return  # The job took too long, and another thread has taken over.
                self._current = None
                self._on_done()
            del job  # An idle thread must not keep a large body in memory.


class Preprocessor:
    """Only the worker's thread calls this. A background thread calls `on_done` after each job."""

    def __init__(self, on_done: Callable[[], None], stall_seconds: float) -> None:
        self._on_done, self._stall_seconds = on_done, stall_seconds
        self._threads: dict[tuple[Tier, int], TierThread] = {}
        self._fetching_lanes = cycle(range(1, FETCHING_THREADS + 1))
        self._pending: dict[Attempt, PendingJob] = {}

    @property
    def held(self) -> Counter[Tier]:
        return Counter(job.claim.tier for job in self._pending.values())

    def submit(self, claim: Claim, model: LoadedModel) -> Begun | None:
        """Return the job's answer or failure now if that is quick, or else later from `take`."""
        urls = list(_image_urls(claim.body)) if model.images else []
        lane = next(self._fetching_lanes) if any(url[:4] != "data" for url in urls) else 0
        has_queue = any((j.claim.tier, j.lane) == (claim.tier, 0) for j in self._pending.values())
        if not (has_queue or urls or claim.checkpoint) and _is_quick(claim.body):
            return _begin(claim, model)
        if (claim.tier, lane) not in self._threads:
            self._threads[claim.tier, lane] = TierThread(self._on_done)
        self._pending[claim.attempt] = job = PendingJob(claim, model, lane, Future())
        self._threads[claim.tier, lane].submit(job)
        return None

    def take(self) -> list[Begun]:
        """Return the new answers and failures. A job fails if it takes over `stall_seconds`."""
        for thread in self._threads.values():
            thread.replace_if_hung(self._stall_seconds)
        # Check the newest first, so a thread that finishes jobs meanwhile cannot reorder them.
        done = [attempt for attempt, job in reversed(self._pending.items()) if job.future.done()]
        return [self._pending.pop(attempt).future.result() for attempt in reversed(done)]

    def abort(self, attempt: Attempt) -> None:
        """Forget the job. If its thread has started on it, the result is dropped."""
        if job := self._pending.pop(attempt, None):
            job.future.cancel()

    def abort_all(self) -> list[Attempt]:
        for attempt in (attempts := list(self._pending)):
            self.abort(attempt)
        return attempts

    def stop(self) -> None:
        self.abort_all()
        for thread in self._threads.values():
            thread.stop()


def _begin(claim: Claim, model: LoadedModel) -> Begun:
    try:
        return begin_answer(claim, model)
    except EngineGone:
        return claim.attempt
    except BaseException as error:
        return failure_of(claim.attempt, error)


def _image_urls(body: Json) -> Iterator[str]:
    """Find the images of a body that has yet to be validated."""
    values: list[Any] = [body.get(name) for name in ("messages", "input", "previous_items")]
    for value in values:
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += value.get("content"), value.get("output")
            if url := value.get("image_url"):
                yield str(url.get("url") if isinstance(url, dict) else url)


def _is_quick(body: Json) -> bool:
    if any(map(body.get, SCHEMA_FIELDS)):
        return False
    values: list[Any] = [body]
    left = MAX_INLINE_CHARACTERS
    for value in values:
        if isinstance(value, str | list | dict):
            left -= len(value) * (1 if isinstance(value, str) else VALUE_CHARACTERS)
            if left < 0:
                return False
            if not isinstance(value, str):
                values += value.values() if isinstance(value, dict) else value
    return True
