"""Begins answers in background threads: validation, the template, tokenizing and schemas.

Each tier has a thread of its own, so a job never waits for one of a lower tier, and the jobs of a
tier stay in order.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from gpu_worker.runtime.failures import failure_of
from gpu_worker.text import begin_answer
from gpu_worker.text.answer import Answer
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Attempt, Claim, Outcome
from jobs.model.bodies.base import FORMAT_FIELDS
from jobs.model.job import Json, Tier

# A body of up to this size takes a few milliseconds, and is not worth a change of threads. Each
# value in it counts as VALUE_CHARACTERS, on top of its text.
MAX_INLINE_CHARACTERS, VALUE_CHARACTERS = 16_384, 16
# These fields may hold a schema or a pattern, which can take seconds even if it is short.
SCHEMA_FIELDS = (*FORMAT_FIELDS, "structured_outputs", "response_format", "text", "tools")


class PendingJob(NamedTuple):
    tier: Tier
    future: Future[Answer | Outcome]


class Preprocessor:
    """Only the worker's thread calls this. A background thread calls `on_done` after each job."""

    def __init__(self, on_done: Callable[[Answer | Outcome], None]) -> None:
        self._on_done = on_done
        self._threads = {tier: ThreadPoolExecutor(1, "preprocessor") for tier in Tier}
        self._pending: dict[Attempt, PendingJob] = {}

    @property
    def held(self) -> Counter[Tier]:
        return Counter(job.tier for job in self._pending.values())

    def submit(self, claim: Claim, model: LoadedModel) -> Answer | Outcome | None:
        """Return the job's answer or failure now if that is quick, or else later from `take`."""
        has_queue = any(job.tier == claim.tier for job in self._pending.values())
        if not (has_queue or claim.checkpoint) and _is_quick(claim.body):
            return _begin(claim, model)
        future = self._threads[claim.tier].submit(_begin, claim, model)
        self._pending[claim.attempt] = PendingJob(claim.tier, future)
        future.add_done_callback(self._report)
        return None

    def take(self) -> list[Answer | Outcome]:
        # Going backwards, a job that is seen to be done has all those before it done too.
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

    def _report(self, future: Future[Answer | Outcome]) -> None:
        if not future.cancelled():
            self._on_done(future.result())


def _begin(claim: Claim, model: LoadedModel) -> Answer | Outcome:
    try:
        return begin_answer(claim, model)
    except BaseException as error:
        return failure_of(claim.attempt, error)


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
