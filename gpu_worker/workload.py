"""The jobs that a worker holds, and what it has yet to tell its engine and the database."""

from collections.abc import Iterable

from gpu_worker.answer import Answer, LoadedModel, request_id
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Request
from gpu_worker.engine_process import Report
from jobs.claims import Attempt, Checkpoint, Claim, Outcome
from jobs.errors import Refusal
from jobs.job import ENGINE_CRASHED

# Crashes since the job last ran steadily. The first is seldom a job's fault.
SUSPECT_AFTER, FAIL_AFTER = 2, 5
STEADY_TOKENS = 16  # more than the one that even a job that fails in decode gets from each prefill
GIVEN_UP = (
    f"The engine or its worker went down {FAIL_AFTER} times with this job, which was to run alone "
    f"for the last {FAIL_AFTER - SUSPECT_AFTER}. The worker's log has the cause."
)


class Workload:
    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []  # kept until the database has them
        self.slots = 0  # until the engine says
        self._answers: dict[str, Answer] = {}
        self._suspect: Claim | None = None  # it waits for an empty engine
        self._is_isolating = False
        self._num_running = 0
        self._new_requests: list[Request] = []
        self._aborts: list[str] = []

    @property
    def room(self) -> int:
        """Free slots, but only a few at a time: a job that waits here is lost to other workers."""
        if self._suspect or (self._is_isolating and self._answers):
            return 0
        held = len(self._answers)
        waiting = max(0, held - self._num_running)
        return min(self.slots - held, max(self.slots // 4, 4) - waiting)

    @property
    def in_engine(self) -> set[Attempt]:
        return {answer.attempt for answer in self._answers.values()}

    @property
    def is_idle(self) -> bool:
        return not self._answers

    @property
    def attempts(self) -> set[Attempt]:
        waiting = [self._suspect.attempt] if self._suspect else []
        return {*self.in_engine, *waiting, *(outcome.attempt for outcome in self.outcomes)}

    @property
    def steady(self) -> set[Attempt]:
        return {a.attempt for a in self._answers.values() if a.num_new_tokens >= STEADY_TOKENS}

    @property
    def can_try_suspect(self) -> bool:
        return self._suspect is not None and self.is_idle

    def add(self, claim: Claim, model: LoadedModel) -> None:
        if claim.crashes >= FAIL_AFTER:
            self._fail(claim.attempt, RequestError(ENGINE_CRASHED, GIVEN_UP))
        elif claim.crashes >= SUSPECT_AFTER:
            self._suspect = self._suspect or claim  # the bookkeeper hands the others back
        else:
            self._is_isolating = False
            self._begin(claim, model)

    def try_suspect(self, model: LoadedModel) -> None:
        if claim := self._suspect:
            self._suspect, self._is_isolating = None, True
            self._begin(claim, model)

    def apply(self, report: Report) -> None:
        self._num_running = report.num_running
        for rejected_id, error in report.rejections.items():
            if answer := self._answers.pop(rejected_id, None):
                self._fail(answer.attempt, error)
        for output in report.outputs:
            answer = self._answers.get(output.request_id)
            if answer and (response := answer.take(output)):
                self.outcomes.append(Outcome(answer.attempt, result=response))
                del self._answers[output.request_id]
                if output.finish_reason is None:  # a stop string, which the engine cannot see
                    self._aborts.append(output.request_id)

    def drop(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if self._suspect and self._suspect.attempt == attempt:
                self._suspect = None
            if self._answers.pop(request_id(attempt), None):
                self._aborts.append(request_id(attempt))

    def take_checkpoints(self) -> dict[Attempt, Checkpoint]:
        """Of the answers that have grown since their last."""
        taken = ((answer.attempt, answer.take_checkpoint()) for answer in self._answers.values())
        return {attempt: checkpoint for attempt, checkpoint in taken if checkpoint}

    def take_messages(self) -> tuple[list[Request], list[str]]:
        """The requests to add to the engine, and the ids to abort."""
        messages = self._new_requests, self._aborts
        self._new_requests, self._aborts = [], []
        return messages

    def _begin(self, claim: Claim, model: LoadedModel) -> None:
        try:
            answer = Answer(claim, model)
        except (RequestError, Refusal) as error:
            self._fail(claim.attempt, error)
        else:
            self._answers[answer.request.id] = answer
            self._new_requests.append(answer.request)

    def _fail(self, attempt: Attempt, error: RequestError | Refusal) -> None:
        self.outcomes.append(Outcome(attempt, error={"code": error.code, "message": error.message}))
