"""The base class of a job's answer while the engine computes it."""

from abc import ABC, abstractmethod
from itertools import count
from typing import Any

from gpu_worker.engine.request import Request
from jobs.model.attempt import Checkpoint, Claim, Delta, TokenTimes
from jobs.model.job import Json


class Answer(ABC):
    """A running job: its engine requests, and the response that is built from their outputs."""

    def __init__(self, claim: Claim) -> None:
        self.attempt, self.tier = claim.attempt, claim.tier
        self.estimated_tokens = claim.estimated_tokens
        self.requests: list[Request] = []
        # This maps the id of each unfinished request to the index of its choice or input.
        self.unfinished: dict[str, int] = {}
        # Each of these requests replaces one that has ended, and has yet to be sent to the engine.
        self.restarts: list[Request] = []
        # Tokens that were restored from an earlier attempt are not counted here.
        self.num_new_tokens = 0
        self.token_times: TokenTimes | None = None
        self._tenant, self._request_numbers = claim.tenant, count()

    @abstractmethod
    def add_output(self, output: Any) -> int:
        """Add one output of the engine, and return how many tokens it adds to the throughput.

        A prompt's tokens count once, however many choices share that prompt. Raise RequestError if
        the output ends a choice that cannot be used.
        """

    @abstractmethod
    def response(self) -> Json:
        """Return the job's result. Call this only once all its requests have finished."""

    def take_checkpoint(self) -> Checkpoint | None:
        """Return the progress to save, or None if there is nothing new that could be resumed."""
        return None

    def take_deltas(self) -> list[Delta]:
        return []

    def _new_request(
        self, index: int, prompt: list[int], max_tokens: int, **options: Any
    ) -> Request:
        # The id is new for each attempt and restart, so that late tokens of an old one are ignored.
        request_id = f"{self.attempt.job_id}#{self.attempt.number}#{next(self._request_numbers)}"
        options |= {"priority": self.tier.value, "cache_salt": self._tenant}
        self.unfinished[request_id] = index
        return Request(request_id, prompt, max_tokens, **options)
