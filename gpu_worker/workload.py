"""The jobs that a worker holds, and what it has yet to tell its engine and the database."""

from collections.abc import Callable, Iterable

from gpu_worker.answer import Answer, request_id
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Request
from gpu_worker.engine_process import Report
from jobs.claims import Attempt, Claim, Outcome
from jobs.errors import Refusal


class Workload:
    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []  # kept until the database has them
        self.slots = 0  # until the engine says
        self._answers: dict[str, Answer] = {}
        self._num_running = 0
        self._new_requests: list[Request] = []
        self._aborts: list[str] = []

    @property
    def room(self) -> int:
        """Free slots, but only a few at a time: a job that waits here is lost to other workers."""
        held = len(self._answers)
        waiting = max(0, held - self._num_running)
        return min(self.slots - held, max(self.slots // 4, 4) - waiting)

    @property
    def attempts(self) -> set[Attempt]:
        return {item.attempt for item in self._answers.values()} | {
            o.attempt for o in self.outcomes
        }

    def add(self, claim: Claim, begin: Callable[[Claim], Answer]) -> None:
        try:
            answer = begin(claim)
        except (RequestError, Refusal) as error:
            self._fail(claim.attempt, error)
        else:
            self._answers[answer.request.id] = answer
            self._new_requests.append(answer.request)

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
        for dropped_id in map(request_id, attempts):
            if self._answers.pop(dropped_id, None):
                self._aborts.append(dropped_id)

    def take_messages(self) -> tuple[list[Request], list[str]]:
        """The requests to add to the engine, and the ids to abort."""
        messages = self._new_requests, self._aborts
        self._new_requests, self._aborts = [], []
        return messages

    def _fail(self, attempt: Attempt, error: RequestError | Refusal) -> None:
        self.outcomes.append(Outcome(attempt, error={"code": error.code, "message": error.message}))
