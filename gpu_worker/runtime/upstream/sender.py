"""Sends claimed jobs to the server within the concurrency limit, and retries those that fail.

Everything here runs on one event loop. A job is either in the outbox, or has a task, which sends it
or waits to return it to the outbox.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from functools import partial

from gpu_worker.runtime.failures import failure_of
from gpu_worker.runtime.upstream.availability import Availability
from gpu_worker.runtime.upstream.client import UpstreamClient
from gpu_worker.runtime.upstream.concurrency import ConcurrencyLimit
from gpu_worker.runtime.upstream.errors import (
    KV_CACHE_FULL,
    RequestRejected,
    ServerBusy,
    ServerDown,
    ServerFault,
    UpstreamError,
)
from gpu_worker.runtime.upstream.exchange import Exchange, UpstreamJob
from gpu_worker.runtime.upstream.outbox import Outbox
from gpu_worker.runtime.upstream.source import UpstreamConfig, UpstreamSource
from jobs.model.attempt import Delta, Outcome
from jobs.model.clock import Clock
from jobs.model.job import STREAM_INTERRUPTED, UPSTREAM_ERROR, Tier
from jobs.model.usage import Usage

TICK_SECONDS = 0.25
# A job fails once it has drawn this many faults from a server that answered other requests.
MAX_FAULTS = 5
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.2, 8.0
# A server that refuses all requests for longer than this counts as down, so that its jobs return to
# the queue, where other workers and fallback models can take them.
MAX_BUSY_SECONDS = 15.0
# These statuses may be about the account, the key or the model, and not about the job.
AMBIGUOUS_STATUSES = (402, 403, 404, 405)
# So that it does not starve, a job is taken back for high jobs at most this many times.
MAX_TIMES_TAKEN_BACK = 3
# A generated token is taken to cost the server as much as this many prompt tokens.
PROMPT_TOKENS_PER_OUTPUT_TOKEN = 16

# This is a piece of a job's stream, the job's end, or None if the job goes back to the queue.
JobEvent = Delta | Outcome | None


class Sender:
    def __init__(
        self,
        source: UpstreamSource,
        config: UpstreamConfig,
        report: Callable[[UpstreamJob, JobEvent], None],
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        self._config, self._report, self._wake, self._clock = config, report, wake, clock
        self._client = UpstreamClient(source.url, config.key)
        self.availability = Availability(source, self._client, config, self._on_change, clock)
        self.concurrency = ConcurrencyLimit(config.max_in_flight, clock)
        self.outbox = Outbox(clock)
        self._tasks = asyncio.TaskGroup()
        self._in_flight: dict[UpstreamJob, Exchange] = {}  # The oldest comes first.
        self._num_high = 0
        self._paused_until = self._silent_since = clock()
        self._busy_since = self._earliest_answered = math.inf

    async def run(self) -> None:
        """Run until cancelled, which closes every request."""
        async with self._client, self._tasks:
            self._tasks.create_task(self.availability.watch())
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self._check_silence()
                self._send_more()
                self._wake()

    def add(self, jobs: list[UpstreamJob]) -> None:
        for job in jobs:
            self._queue(job)
        if any(job.tier == Tier.HIGH for job in jobs) and len(self._in_flight) > self._num_high:
            self._make_room()
        self._send_more()

    def abort(self, jobs: Iterable[UpstreamJob]) -> None:
        for job in jobs:
            self._cancel(job)
            self.outbox.discard(job)
        self._send_more()

    def _queue(self, job: UpstreamJob) -> None:
        job.task = None
        if self.availability.is_up:
            self.outbox.add(job)
        else:
            self._report(job, None)

    def _cancel(self, job: UpstreamJob) -> None:
        if job.task:
            job.task.cancel()
            self._note_returned(job)

    def _on_change(self) -> None:
        if not self.availability.is_up:
            # A server that looks hung may only be slow, so a request in flight is given up only if
            # its job has another model to go to.
            stuck = [j for j in self._in_flight if j.claim.has_fallback and not j.num_deltas]
            for job in (*stuck, *self.outbox.clear()):
                self._cancel(job)
                self._report(job, None)
        elif slots := self.availability.reported_slots:
            self.concurrency.assume_slots(slots)
            self.outbox.cache_slots = slots  # Only llama.cpp reports its slots.
        self._busy_since = math.inf
        self._wake()

    def _make_room(self) -> None:
        """Free a slot for each waiting high job, and keep some free for the next ones.

        The newest requests are taken back, because they may still be waiting in the server, and
        otherwise lose the least.
        """
        self.concurrency.keep_room()
        excess = len(self._in_flight) + self.outbox.count(Tier.HIGH) - self.concurrency.slots
        for job in reversed(list(self._in_flight)):
            can_restart = not job.num_deltas and job.times_taken_back < MAX_TIMES_TAKEN_BACK
            if excess > 0 and job.tier > Tier.HIGH and can_restart:
                excess, job.times_taken_back = excess - 1, job.times_taken_back + 1
                self._cancel(job)
                self._queue(job)

    def _has_room(self, tier: Tier) -> bool:
        concurrency, total = self.concurrency, len(self._in_flight)
        if tier == Tier.HIGH:
            return self._num_high < concurrency.limit and total < concurrency.cap
        return total < concurrency.limit_below_high

    def _send_more(self) -> None:
        if self._clock() < self._paused_until:
            return
        while job := self.outbox.take(self._has_room, len(self._in_flight)):
            exchange = self._in_flight[job] = Exchange(
                job, partial(self._on_delta, job), self._clock
            )
            self._num_high += job.tier == Tier.HIGH
            self.concurrency.note_in_flight(len(self._in_flight))
            job.task = self._tasks.create_task(self._send(exchange))

    def _note_returned(self, job: UpstreamJob) -> None:
        if self._in_flight.pop(job, None):
            self.outbox.note_returned(job)
            self._num_high -= job.tier == Tier.HIGH
            self.concurrency.note_in_flight(len(self._in_flight))

    def _on_delta(self, job: UpstreamJob, delta: Delta) -> None:
        self.availability.note_output()
        self.outbox.note_computed(job)
        self._report(job, delta)

    def _check_silence(self) -> None:
        """Time out silent requests, and test a server that has long answered none of them.

        A request's time starts again whenever one that was sent before it is answered, because
        until then it may only have waited its turn.
        """
        now, earliest, self._earliest_answered = self._clock(), self._earliest_answered, math.inf
        for exchange in self._in_flight.values():
            if exchange.sent_at >= earliest:
                exchange.heard_at = now
            elif now > exchange.heard_at + self._config.timeout_seconds:
                exchange.time_out()
        if not (self._in_flight and self.availability.is_up):
            self._silent_since = now
        elif now > max(self._silent_since, self.availability.heard_at) + self._config.stall_seconds:
            self._silent_since = now
            self._tasks.create_task(self.availability.test())

    async def _send(self, exchange: Exchange) -> None:
        try:
            await self._run_exchange(exchange)
        except Exception as error:
            # An exception that left this task would cancel every other task of the group.
            self._note_returned(exchange.job)
            self._report(exchange.job, failure_of(exchange.job.claim.attempt, error))
        self._send_more()

    async def _run_exchange(self, exchange: Exchange) -> None:
        job, had_company = exchange.job, len(self._in_flight) > 1
        body = job.translator.request(str(self.availability.remote), self._config)
        try:
            outcome = await exchange.run(self._client, body)
        except UpstreamError as error:
            self._note_returned(job)
            # A request that overflows the KV cache all by itself is at fault, and is not delayed.
            is_full = isinstance(error, ServerFault) and KV_CACHE_FULL in error.detail
            is_crowded = is_full and (had_company or self._in_flight)
            await self._handle(job, ServerBusy(500, error.detail, 0) if is_crowded else error)
        else:
            self._note_returned(job)
            self._note_answer(exchange, Usage.of(outcome.result))
            self._report(job, outcome)

    def _note_answer(self, exchange: Exchange, usage: Usage) -> None:
        job, sent_at = exchange.job, exchange.sent_at
        prompt_work = max(0, usage.prompt - usage.cached) / PROMPT_TOKENS_PER_OUTPUT_TOKEN
        self.concurrency.note_answer(sent_at, 1 + usage.answer + prompt_work)
        self.availability.note_answer(job.translator.endpoint, sent_at)
        self._earliest_answered = min(self._earliest_answered, sent_at)
        self._busy_since = math.inf

    async def _handle(self, job: UpstreamJob, error: UpstreamError) -> None:
        """Fail the job, send it again after a pause, or give it back if the server is down."""
        availability, failed_at = self.availability, self._clock()
        pause = min(FIRST_RETRY_SECONDS * 2 ** min(job.retries, 10), MAX_RETRY_SECONDS)
        job.retries += 1
        if isinstance(error, ServerDown):
            availability.mark_down(error)
        elif isinstance(error, ServerBusy):
            # A job that is refused again while others are answered may be too large for the
            # account's rate limit. Only that job waits, or it would slow the worker to a halt.
            if availability.worked_at <= job.refused_at or error.retry_after > MAX_BUSY_SECONDS:
                self._slow_down(error)
            job.refused_at, pause = min(job.refused_at, failed_at), max(pause, error.retry_after)
        if job.num_deltas:
            message = f"After the stream had begun, the upstream server {error}"
            return self._fail(job, STREAM_INTERRUPTED, message)
        if isinstance(error, RequestRejected):
            if error.status in AMBIGUOUS_STATUSES:
                await availability.test()
            if availability.is_up or error.status not in AMBIGUOUS_STATUSES:
                return self._fail(job, error.code, error.detail or f"The upstream server {error}")
        elif availability.is_up:
            self._send_more()
            await asyncio.sleep(pause)
            if isinstance(error, ServerFault) and await availability.has_worked_since(failed_at):
                job.faults += 1
        if job.faults == MAX_FAULTS:
            message = f"{MAX_FAULTS} times, while other requests succeeded, the upstream server"
            return self._fail(job, UPSTREAM_ERROR, f"{message} {error}")
        return self._queue(job)

    def _slow_down(self, error: ServerBusy) -> None:
        now = self._clock()
        self.concurrency.note_refusal()
        pause = error.retry_after or (0 if self._in_flight else FIRST_RETRY_SECONDS)
        self._paused_until = max(self._paused_until, now + pause)
        self._busy_since = min(self._busy_since, now)
        is_only_refusing = not self._in_flight and now > self._busy_since + MAX_BUSY_SECONDS
        if is_only_refusing or pause > MAX_BUSY_SECONDS:
            self.availability.mark_down(error)

    def _fail(self, job: UpstreamJob, code: str, message: str) -> None:
        self._report(job, Outcome(job.claim.attempt, error={"code": code, "message": message}))
