"""A benchmark worker that runs no model, and answers every job immediately with one token."""

import os
import time
from collections.abc import Callable, Collection, Sequence

from gpu_worker.engine.options import GPU_LIMITS
from gpu_worker.logs import log_to_stderr
from gpu_worker.runtime.base import Capacity, Runtime, RuntimeOutput
from headrace.options import QueueOptions, StorageOptions
from headrace.process import Process
from jobs.metrics.journal import MetricsBuffer
from jobs.model.attempt import Attempt, Claim, Outcome, TokenTimes
from jobs.model.job import Json
from jobs.model.usage import Usage
from jobs.queue.fleet import WorkerStatus

MODEL = "no-op"
SLOTS = GPU_LIMITS[0].sequences


class NoOpRuntime(Runtime):
    slots = SLOTS

    def __init__(self, model: str = MODEL) -> None:
        super().__init__(model)
        self._outcomes: list[Outcome] = []

    def start(
        self, wake: Callable[[], None], note_progress: Callable[[], None], metrics: MetricsBuffer
    ) -> None:
        wake()

    @property
    def is_ready(self) -> bool:
        return True

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.slots)

    @property
    def status(self) -> WorkerStatus:
        return WorkerStatus(self.model, self.slots)

    def submit(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            result = self._chat_completion(claim.attempt.job_id)
            self._outcomes.append(Outcome(claim.attempt, result, token_times=TokenTimes(0, None)))

    def abort(self, attempts: Collection[Attempt]) -> None:
        pass

    def poll(self, *, with_checkpoints: bool = False) -> RuntimeOutput:
        outcomes, self._outcomes = self._outcomes, []
        return RuntimeOutput(outcomes=outcomes)

    def interrupt(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def _chat_completion(self, job_id: str) -> Json:
        """Return a result shaped like a real chat completion, so that storing it is realistic."""
        message = {"role": "assistant", "content": "word ", "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return {
            "id": f"chatcmpl-{job_id.removeprefix('job_')}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "system_fingerprint": "none",
            "choices": [choice],
            "usage": Usage(prompt=1, answer=1).for_completions(),
        }


def main() -> None:
    log_to_stderr()
    storage = StorageOptions(database_url=os.environ["HEADRACE_DATABASE_URL"])
    process = Process(storage, QueueOptions(os.environ["HEADRACE_BROKER_URL"]))
    process.join_cluster()
    process.add_runtime(NoOpRuntime())
    process.run()


if __name__ == "__main__":
    main()
