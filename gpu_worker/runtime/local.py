"""The runtime that runs jobs on Headrace's own engine, in a child process.

It turns each claim into engine requests, and the engine's tokens back into deltas and results.
"""

import logging
import math
import queue
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.request import Activity, Output, Request, Vector
from gpu_worker.runtime.base import Capacity, Runtime, RuntimeOutput
from gpu_worker.runtime.engine_process import (
    EngineEvent,
    EngineExited,
    EngineLoading,
    EngineProcess,
    EngineReady,
    StepReport,
)
from gpu_worker.runtime.failures import failure_of
from gpu_worker.runtime.preprocessor import Preprocessor
from gpu_worker.runtime.throughput_meter import ThroughputMeter
from gpu_worker.text.answer import Answer
from gpu_worker.text.image_urls import ImageLoader
from gpu_worker.text.images import ImageSupport
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.tokenizer import Tokenizer
from jobs.metrics.journal import MetricsBuffer
from jobs.metrics.series import BATCH_SIZE, COLD_START, COMPUTED, PREEMPTIONS
from jobs.model.attempt import Attempt, Claim, Outcome
from jobs.model.bodies.conversation import Effort
from jobs.model.catalog import ModelKind
from jobs.model.job import Tier
from jobs.model.usage import Usage
from jobs.queue.fleet import RELOADING, WorkerStatus

log = logging.getLogger(__name__)

# A job's crash count is reset once an attempt has generated this many tokens. One token would not
# be enough: a job that crashes the engine whenever it decodes still gets a token from each prefill.
STABLE_TOKENS = 16
# For each this many slots, one more sequence is claimed and waits in the engine for a free slot.
SLOTS_PER_PREFETCH = 16


class LocalRuntime(Runtime):
    def __init__(
        self,
        engine: EngineProcess,
        default_max_tokens: int | None = None,
        reasoning_effort: Effort | None = None,
        stall_seconds: float = math.inf,
        *,
        default_truncate: bool = False,
        image_loader: ImageLoader | None = None,
        retries_hung_load: bool = True,
    ) -> None:
        """Take over an engine that has been started, and may still be loading."""
        super().__init__(engine.source.name)
        self._engine = engine
        # The files that the first engine fetches replace the source, so the weights never change.
        self.source = engine.source
        self._stall_seconds = self._load_timeout = stall_seconds
        self._retries_hung_load = retries_hung_load
        self._default_max_tokens, self._reasoning_effort = default_max_tokens, reasoning_effort
        self._default_truncate, self._image_loader = default_truncate, image_loader or ImageLoader()
        self._events: queue.SimpleQueue[EngineEvent] = queue.SimpleQueue()
        self._loaded: LoadedModel | None = None
        self._is_loading = True
        self._preprocessor = Preprocessor(lambda: self._wake(), stall_seconds)
        self._kind: ModelKind | None = None
        self._engine_slots, self._cache_tag, self._activity = 0, "", Activity()
        self._answers: dict[Attempt, Answer] = {}
        self._answer_by_request: dict[str, Answer] = {}
        self._slots_per_job: Counter[Tier] = Counter()
        self._unsent_requests: list[Request] = []
        self._unsent_aborts: list[str] = []
        self._output = RuntimeOutput()
        self._meter, self._metered_at = ThroughputMeter(), time.monotonic()

    def start(
        self, wake: Callable[[], None], note_progress: Callable[[], None], metrics: MetricsBuffer
    ) -> None:
        log.info("Loading %s", self.model)
        self._wake, self._note_progress, self._metrics = wake, note_progress, metrics
        self._listen_to_engine()

    @property
    def is_ready(self) -> bool:
        return not self._is_loading and self._engine.is_alive

    @property
    def unready_reason(self) -> str | None:
        return RELOADING if self._loaded and not self.is_ready else None

    @property
    def capacity(self) -> Capacity:
        held = Counter(answer.tier for answer in self._answer_by_request.values())
        for tier, jobs in self._preprocessor.held.items():
            held[tier] += jobs * (self._slots_per_job[tier] or 1)
        slots, running = self._slots, self._activity.running
        return Capacity(
            slots, held, running, self._slots_per_job, prefetch=slots // SLOTS_PER_PREFETCH
        )

    @property
    def status(self) -> WorkerStatus:
        return WorkerStatus(
            self.model,
            self._slots,
            self._cache_tag,
            self._meter.throughput,
            kv_use=self._activity.kv_use if self._answers else 0,
            unready_reason=self.unready_reason,
            kind=self._kind,
            weights=self.source.weights,
        )

    def submit(self, claims: Sequence[Claim]) -> None:
        self._meter_idle_time()
        for claim in claims:
            if not (self._loaded and self._can_take(claim.tier)):
                self._output.declined.add(claim.attempt)
                continue
            match self._preprocessor.submit(claim, self._loaded):
                case Answer() as answer:
                    self._admit(answer)
                case Outcome() as failure:
                    self._output.outcomes.append(failure)
                case Attempt():
                    self._output.declined.add(claim.attempt)
        self._send_to_engine()

    def abort(self, attempts: Collection[Attempt]) -> None:
        self._meter_idle_time()
        for attempt in attempts:
            self._preprocessor.abort(attempt)
            if answer := self._answers.get(attempt):
                self._forget(answer)
        self._send_to_engine()

    def poll(self, *, with_checkpoints: bool = False) -> RuntimeOutput:
        self._meter_idle_time()
        for _ in range(self._events.qsize()):
            match self._events.get():
                case StepReport() as report:
                    self._apply_step(report)
                case EngineLoading(folder) if folder and not self._loaded:
                    self._tokenizer = Tokenizer(folder, max_context=0)
                case EngineReady() as ready:
                    self._finish_loading(ready)
                case EngineExited(code):
                    self._restart_engine(code)
                case SetupError() as error:
                    raise error
        if self._is_loading:
            self._kill_if_hung()
        else:
            self._admit_preprocessed()
        if with_checkpoints:
            self._take_checkpoints()
        self._send_to_engine()
        output, self._output = self._output, RuntimeOutput()
        return output

    def interrupt(self) -> None:
        self._engine.kill()

    def stop(self) -> None:
        self._preprocessor.stop()
        self._engine.stop()

    @property
    def _slots(self) -> int:
        return self._engine_slots if self.is_ready else 0

    def _listen_to_engine(self) -> None:
        def on_event(event: EngineEvent) -> None:
            self._events.put(event)
            self._note_progress()
            self._wake()

        self._engine.listen(on_event)

    def _kill_if_hung(self) -> None:
        if self._engine.is_alive and time.monotonic() > self._engine.heard_at + self._load_timeout:
            log.error(
                "Loading has made no progress in %g seconds (--stall-seconds)", self._load_timeout
            )
            self._engine.kill()
            if not self._retries_hung_load:
                raise SetupError(f"Loading {self.model} has hung (--stall-seconds)")
            # The load may only have been slow without reporting progress, so allow the next longer.
            self._load_timeout *= 2

    def _finish_loading(self, ready: EngineReady) -> None:
        self.source = fetched = ready.fetched
        if self._loaded:
            # After a restart the model is the same, but its KV cache may have another size.
            loaded = replace(self._loaded, max_length=ready.capacity.max_length)
        else:
            self._tokenizer.max_context = ready.capacity.max_context
            tokens = ready.capacity.image_tokens
            images = tokens and ImageSupport(tokens, self._text_for_image, self._image_loader)
            loaded = LoadedModel.of(
                self.model,
                fetched.folder,
                str(fetched.weights.fingerprint),
                ready.capacity,
                self._tokenizer,
                self._default_max_tokens,
                self._reasoning_effort,
                self._default_truncate,
                images,
            )
        self._kind = loaded.kind
        self._loaded, self._cache_tag = loaded, loaded.cache_tag
        self._engine_slots, self._is_loading = ready.capacity.slots, False
        self._load_timeout = self._stall_seconds
        with self._metrics.writing() as totals:
            totals.observe(COLD_START, self.model, value=time.monotonic() - self._engine.started_at)
        log.info("Serving %s: %s", self.model, ready.description)

    def _text_for_image(self, size: tuple[int, int]) -> str:
        return self._engine.text_for_image(size)

    def _restart_engine(self, exit_code: int | None) -> None:
        if self._is_loading and not self._engine.was_killed:
            raise SetupError(f"The engine ended with status {exit_code} while it loaded the model")
        log.error(
            "The engine ended with status %s; requeueing its jobs and restarting it", exit_code
        )
        self._take_checkpoints()
        self._output.crashed.update(self._answers)
        # These jobs never reached the engine, so the crash does not count against them.
        self._output.declined.update(self._preprocessor.abort_all())
        self._engine.stop()
        self.abort(list(self._answers))
        self._activity, self._is_loading = Activity(), True
        self._engine = EngineProcess(self.source, self._engine.options)
        self._listen_to_engine()

    def _can_take(self, tier: Tier) -> bool:
        """Say whether there is an engine, and jobs with many sequences do not already fill it.

        A job takes a slot for each choice or input. The worker learns that number only after it has
        claimed the job, so it can claim too many jobs.
        """
        if self._slots_per_job[tier] <= 1:
            return self.is_ready
        ahead = (answer for answer in self._answers.values() if answer.tier <= tier)
        return sum(len(answer.unfinished) - 1 for answer in ahead) < self._slots

    def _admit_preprocessed(self) -> None:
        # An engine with no requests reports no steps, and must not be taken for hung. Once it has
        # requests, only its steps count as progress.
        if self._preprocessor.held and not self._answers:
            self._note_progress()
        for begun in self._preprocessor.take():
            if isinstance(begun, Outcome):
                self._output.outcomes.append(begun)
            elif isinstance(begun, Attempt):
                self._output.declined.add(begun)
            elif self._can_take(begun.tier):
                self._admit(begun)
            else:
                self._output.declined.add(begun.attempt)

    def _admit(self, answer: Answer) -> None:
        self._answers[answer.attempt] = answer
        self._answer_by_request |= dict.fromkeys(answer.unfinished, answer)
        self._unsent_requests += answer.requests
        if answer.requests:
            self._slots_per_job[answer.tier] = len(answer.requests)
        # Collect at once, because the claim's checkpoint may already hold the whole answer.
        self._collect(answer)

    def _apply_step(self, report: StepReport) -> None:
        for request_id, error in report.rejections.items():
            if answer := self._answer_by_request.get(request_id):
                self._fail(answer, error)
        advanced, tokens = {}, Counter[Tier]()
        for output in report.outputs:
            if answer := self._answer_by_request.get(output.request_id):
                advanced[answer.attempt] = answer
                try:
                    tokens[answer.tier] += self._apply_output(answer, output)
                except BaseException as error:
                    self._fail(advanced.pop(answer.attempt), error)
        for answer in advanced.values():
            self._collect(answer)
        self._meter.note_step(report.seconds, tokens)
        self._activity = step = report.activity
        if step.sequences:
            with self._metrics.writing() as totals:
                totals.observe(BATCH_SIZE, self.model, value=step.sequences)
                totals.count(COMPUTED, self.model, by=step.tokens)
                totals.count(PREEMPTIONS, self.model, by=step.preemptions)

    def _apply_output(self, answer: Answer, output: Output | Vector) -> int:
        """Add an engine output to its answer. Return the tokens that it adds to the throughput."""
        tokens = answer.add_output(output)
        if output.request_id not in answer.unfinished:
            del self._answer_by_request[output.request_id]
            # The engine sees neither stop strings nor the end of reasoning, so it must be told.
            if isinstance(output, Output) and not output.finish_reason:
                self._unsent_aborts.append(output.request_id)
            while answer.restarts:
                self._unsent_requests.append(request := answer.restarts.pop())
                self._answer_by_request[request.id] = answer
        return tokens

    def _collect(self, answer: Answer) -> None:
        """Queue the answer's new deltas for the next `poll`, and its result if it is complete."""
        try:
            if deltas := answer.take_deltas():
                self._output.deltas.setdefault(answer.attempt, []).extend(deltas)
            if answer.unfinished:
                return
            result = answer.response()
            self._meter.note_finished(answer.estimated_tokens, Usage.of(result).total)
        except BaseException as error:
            self._fail(answer, error)
        else:
            self._output.outcomes.append(Outcome(answer.attempt, result, None, answer.token_times))
            self._forget(answer)

    def _take_checkpoints(self) -> None:
        for attempt, answer in list(self._answers.items()):
            try:
                if checkpoint := answer.take_checkpoint():
                    self._output.checkpoints[attempt] = checkpoint
            except BaseException as error:
                self._fail(answer, error)
            if answer.num_new_tokens >= STABLE_TOKENS:
                self._output.stable.add(attempt)

    def _fail(self, answer: Answer, error: BaseException) -> None:
        self._output.outcomes.append(failure_of(answer.attempt, error))
        # The answer may have been left half way through a change, so its own list is not trusted.
        by_request = self._answer_by_request
        answer.unfinished = {key: 0 for key, each in by_request.items() if each is answer}
        self._forget(answer)

    def _forget(self, answer: Answer) -> None:
        del self._answers[answer.attempt]
        for request_id in answer.unfinished:
            del self._answer_by_request[request_id]
            self._unsent_aborts.append(request_id)

    def _send_to_engine(self) -> None:
        requests, aborts = self._unsent_requests, self._unsent_aborts
        self._unsent_requests, self._unsent_aborts = [], []
        if (requests or aborts) and self.is_ready:
            self._engine.send(requests, aborts)

    def _meter_idle_time(self) -> None:
        """Tell the throughput meter that the time since the last call was idle, if no job ran."""
        since, self._metered_at = self._metered_at, time.monotonic()
        if not self._answers:
            self._meter.note_idle(self._metered_at - since)
