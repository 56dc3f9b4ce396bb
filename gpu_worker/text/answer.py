"""What a worker asks of any job that it holds."""

from abc import ABC, abstractmethod
from typing import Any

from gpu_worker.engine.request import Request
from jobs.model.attempt import Checkpoint, Claim, Delta, TokenTimes
from jobs.model.job import Json


class Answer(ABC):
    def __init__(self, claim: Claim) -> None:
        self.attempt, self.tier = claim.attempt, claim.tier
        self.estimated_tokens = claim.estimated_tokens
        self.requests: list[Request] = []
        self.unfinished: dict[str, int] = {}  # the index of each request that has yet to end
        self.num_new_tokens = 0  # of this attempt
        self.token_times: TokenTimes | None = None
        self._tenant = claim.tenant

    @abstractmethod
    def take(self, output: Any) -> int:
        """Returns how many tokens of work that stands for."""

    @abstractmethod
    def response(self) -> Json:
        """Once nothing is unfinished."""

    def take_checkpoint(self) -> Checkpoint | None:
        """None if the last one still holds."""
        return None

    def take_deltas(self) -> list[Delta]:
        return []

    def _ask(self, index: int, prompt: list[int], max_tokens: int, **more: Any) -> None:
        # Tokens still in the pipe from an earlier attempt must not join this one.
        request_id = f"{self.attempt.job_id}#{self.attempt.number}#{index}"
        more |= {"priority": self.tier.value, "cache_salt": self._tenant}
        self.requests.append(Request(request_id, prompt, max_tokens, **more))
        self.unfinished[request_id] = index
