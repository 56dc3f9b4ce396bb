"""The runtime that runs jobs on an upstream server.

It keeps the worker's view of the jobs. A `Sender` does the work, on an event loop in another
thread, and reports back through a queue.
"""

import asyncio
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import count

from gpu_worker.runtime.base import Capacity, Runtime, RuntimeOutput
from gpu_worker.runtime.failures import failure_of
from gpu_worker.runtime.throughput_meter import ThroughputMeter
from gpu_worker.runtime.upstream.exchange import UpstreamJob
from gpu_worker.runtime.upstream.sender import JobEvent, Sender
from gpu_worker.runtime.upstream.source import UpstreamConfig, UpstreamSource
from gpu_worker.runtime.upstream.translation import translator_for
from jobs.metrics.journal import MetricsBuffer
from jobs.metrics.series import COLD_START, COMPUTED
from jobs.model.attempt import Attempt, Claim, Delta
from jobs.model.errors import Refusal
from jobs.model.job import STREAM_INTERRUPTED, Tier
from jobs.model.usage import Usage
from jobs.queue.fleet import WorkerStatus

# For this many requests in flight, one more job is claimed ahead, so that the server does not wait
# for the database when a request ends.
REQUESTS_PER_SPARE_JOB = 8
# A group of events is small enough for the spare jobs to last until it has been replaced.
JOBS_PER_GROUPED_EVENT = 32
STOP_SECONDS = 5


class UpstreamRuntime(Runtime):
    def __init__(self, source: UpstreamSource, config: UpstreamConfig) -> None:
        super().__init__(source.name)
        self._sender = Sender(source, config, self._report, self._wake, time.monotonic)
        self._events: queue.SimpleQueue[tuple[UpstreamJob, JobEvent]] = queue.SimpleQueue()
        self._group: list[tuple[UpstreamJob, JobEvent]] = []  # Only the sender's thread uses this.
        self._jobs: dict[Attempt, UpstreamJob] = {}
        self._held: Counter[Tier] = Counter()
        self._numbers = count()
        self._output = RuntimeOutput()
        self._meter, self._busy_seconds = ThroughputMeter(), 0.0

    def start(
        self, wake: Callable[[], None], note_progress: Callable[[], None], metrics: MetricsBuffer
    ) -> None:
        self._wake_worker, self._note_progress, self._metrics = wake, note_progress, metrics
        self._metered_at = time.monotonic()
        self._starting_since: float | None = self._metered_at
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self._sender.run())
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return self._sender.availability.is_up

    @property
    def unready_reason(self) -> str | None:
        return self._sender.availability.reason

    @property
    def capacity(self) -> Capacity:
        # Jobs that wait for a shared prefix take no slot, so other jobs can fill the server.
        look_ahead = self._sender.outbox.look_ahead(self._sender.concurrency.limit)
        return Capacity(self._slots + look_ahead, self._held, Counter[int](self._held))

    @property
    def status(self) -> WorkerStatus:
        availability = self._sender.availability
        return WorkerStatus(
            self.model,
            self._slots,
            availability.cache_tag,
            self._meter.throughput,
            is_upstream=True,
            unready_reason=availability.reason,
            weights=availability.weights,
        )

    def submit(self, claims: Sequence[Claim]) -> None:
        self._meter_time()
        jobs = []
        for claim in claims:
            try:
                jobs.append(self._begin(claim))
            except Exception as error:
                self._output.outcomes.append(failure_of(claim.attempt, error))
        self._loop.call_soon_threadsafe(self._sender.add, jobs)

    def abort(self, attempts: Collection[Attempt]) -> None:
        self._meter_time()
        jobs = [self._forget(attempt) for attempt in attempts if attempt in self._jobs]
        self._loop.call_soon_threadsafe(self._sender.abort, jobs)

    def poll(self, *, with_checkpoints: bool = False) -> RuntimeOutput:
        if self._task.done():
            self._task.result()
        self._meter_time()
        output, self._output, finished = self._output, RuntimeOutput(), []
        for _ in range(self._events.qsize()):
            job, event = self._events.get()
            # A job that was aborted may since have been claimed again, under the same attempt.
            if self._jobs.get(attempt := job.claim.attempt) is not job:
                continue
            if isinstance(event, Delta):
                output.deltas.setdefault(attempt, []).append(event)
                continue
            self._forget(attempt)
            if event is None:
                output.declined.add(attempt)
            else:
                output.outcomes.append(event)
                finished += [(job.claim, Usage.of(event.result))] if event.result else []
        self._record(finished)
        return output

    def interrupt(self) -> None:
        # The sender reports progress even while the server hangs, so the sender itself is stuck.
        self._loop.call_soon_threadsafe(self._task.cancel)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(STOP_SECONDS)
        if not self._thread.is_alive():
            self._runner.close()

    @property
    def _slots(self) -> int:
        limit = self._sender.concurrency.limit
        return limit + -(-limit // REQUESTS_PER_SPARE_JOB) if self.is_ready else 0

    def _run_loop(self) -> None:
        # A failure stays in the task, and `poll` raises it in the worker's thread.
        self._loop.run_until_complete(asyncio.wait([self._task]))
        self._wake()

    def _report(self, job: UpstreamJob, event: JobEvent) -> None:
        """Pass an event to the worker. A busy worker gets ends in groups, one write for each."""
        self._group.append((job, event))
        is_urgent = job.tier == Tier.HIGH or job.translator.is_streamed
        if is_urgent or len(self._group) * JOBS_PER_GROUPED_EVENT >= len(self._jobs):
            self._wake()

    def _wake(self) -> None:
        """Hand over all events. The sender also calls this on every tick."""
        for event in self._group:
            self._events.put(event)
        self._group.clear()
        self._note_progress()
        self._wake_worker()

    def _begin(self, claim: Claim) -> UpstreamJob:
        if claim.num_deltas:
            raise Refusal(
                "The worker that streamed the start of the answer has gone, and an upstream server "
                "cannot continue it. Send the request again.",
                code=STREAM_INTERRUPTED,
            )
        is_headrace = self._sender.availability.is_headrace
        translator = translator_for(claim, self.model, is_headrace=is_headrace)
        job = UpstreamJob(claim, translator, next(self._numbers), time.monotonic())
        self._jobs[claim.attempt] = job
        self._held[claim.tier] += 1
        return job

    def _forget(self, attempt: Attempt) -> UpstreamJob:
        job = self._jobs.pop(attempt)
        self._held[job.tier] -= 1
        return job

    def _meter_time(self) -> None:
        since, self._metered_at = self._metered_at, time.monotonic()
        if self._jobs:
            self._busy_seconds += self._metered_at - since
        else:
            self._meter.note_idle(self._metered_at - since)

    def _record(self, finished: list[tuple[Claim, Usage]]) -> None:
        """Update the throughput and the metrics. Only finished jobs show what a server has done."""
        if self._starting_since is not None and self.is_ready:
            with self._metrics.writing() as totals:
                totals.observe(
                    COLD_START, self.model, value=time.monotonic() - self._starting_since
                )
            self._starting_since = None
        if not finished:
            return
        tokens = Counter[Tier]()
        for claim, _ in finished:
            tokens[claim.tier] += claim.estimated_tokens
        self._meter.note_step(self._busy_seconds, tokens)
        self._meter.note_finished(tokens.total(), tokens.total())
        self._busy_seconds = 0
        with self._metrics.writing() as totals:
            computed = sum(max(0, usage.total - usage.cached) for _, usage in finished)
            totals.count(COMPUTED, self.model, by=computed)
