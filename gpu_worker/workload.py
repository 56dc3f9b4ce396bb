"""The jobs that a worker holds, and what it has yet to tell its engine and the database."""

from collections import Counter
from collections.abc import Iterable

from gpu_worker.answers import begin_answer
from gpu_worker.answers.answer import Answer
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Output, Request, Vector
from gpu_worker.engine_process import Report
from gpu_worker.loaded_model import LoadedModel
from gpu_worker.meter import Meter
from gpu_worker.room import Room
from jobs.checkpoints import Checkpoint, Delta
from jobs.claims import Attempt, Claim, Outcome
from jobs.errors import Refusal
from jobs.job import ENGINE_CRASHED, Tier
from jobs.usage import Usage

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
        self.deltas: dict[Attempt, list[Delta]] = {}  # likewise
        self.slots = 0  # until the engine says
        self.meter = Meter()
        self._answers: dict[Attempt, Answer] = {}
        self._owners: dict[str, Answer] = {}  # of the requests in the engine
        self._suspect: Claim | None = None  # it waits for an empty engine
        self._is_isolating = False
        self._running: Counter[int] = Counter()
        self._sizes: Counter[Tier] = Counter()
        self._new_requests: list[Request] = []
        self._aborts: list[str] = []

    @property
    def room(self) -> Room:
        if self._suspect or (self._is_isolating and self._answers):
            return Room(slots=0)
        return Room(
            self.slots, Counter(a.tier for a in self._owners.values()), self._running, self._sizes
        )

    @property
    def in_engine(self) -> set[Attempt]:
        return set(self._answers)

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

    def is_swamped(self, tier: Tier) -> bool:
        """Whether jobs of many requests have taken the room that seemed free when they came."""
        if self._sizes[tier] <= 1:
            return False
        ahead = (answer for answer in self._answers.values() if answer.tier <= tier)
        return sum(len(answer.unfinished) - 1 for answer in ahead) >= self.slots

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
        self._running, tokens = report.activity.running, Counter[Tier]()
        for rejected_id, error in report.rejections.items():
            if answer := self._owners.get(rejected_id):
                self._forget(answer)
                self._fail(answer.attempt, error)
        grown = {}
        for output in report.outputs:
            if answer := self._owners.get(output.request_id):
                tokens[answer.tier] += self._take(answer, output)
                grown[answer.attempt] = answer
        for answer in grown.values():
            self._settle(answer)
        self.meter.note_step(report.seconds, tokens)

    def drop(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if self._suspect and self._suspect.attempt == attempt:
                self._suspect = None
            if answer := self._answers.get(attempt):
                self._forget(answer)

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
            answer = begin_answer(claim, model)
        except (RequestError, Refusal) as error:
            self._fail(claim.attempt, error)
        else:
            self._answers[answer.attempt] = answer
            self._owners |= dict.fromkeys(answer.unfinished, answer)
            self._new_requests += answer.requests
            self._sizes[answer.tier] = len(answer.requests)
            self._settle(answer)  # its checkpoint may be all of it

    def _take(self, answer: Answer, output: Output | Vector) -> int:
        tokens = answer.take(output)
        if output.request_id not in answer.unfinished:
            del self._owners[output.request_id]
            if isinstance(output, Output) and not output.finish_reason:
                self._aborts.append(output.request_id)  # a stop string, which the engine cannot see
        return tokens

    def _settle(self, answer: Answer) -> None:
        if deltas := answer.take_deltas():
            self.deltas.setdefault(answer.attempt, []).extend(deltas)
        if not answer.unfinished:
            self.outcomes.append(
                Outcome(answer.attempt, response := answer.response(), pace=answer.pace)
            )
            self.meter.note_finished(answer.estimated_tokens, Usage.of(response).total)
            self._forget(answer)

    def _forget(self, answer: Answer) -> None:
        del self._answers[answer.attempt]
        for request_id in answer.unfinished:
            del self._owners[request_id]
            self._aborts.append(request_id)

    def _fail(self, attempt: Attempt, error: RequestError | Refusal) -> None:
        self.outcomes.append(Outcome(attempt, error={"code": error.code, "message": error.message}))
