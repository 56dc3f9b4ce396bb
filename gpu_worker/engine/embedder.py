"""The engine of an encoder: each step embeds as many whole texts as fit, from any jobs."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator

import torch

from gpu_worker.engine.backends.base import describe
from gpu_worker.engine.core.token_budget import TokenBudget
from gpu_worker.engine.errors import RequestError, require_known_tokens
from gpu_worker.engine.models.encoder import Encoder
from gpu_worker.engine.options import StepLimits
from gpu_worker.engine.request import Activity, EngineCapacity, Request, Vector


class Embedder:
    def __init__(self, model: Encoder, limits: StepLimits, max_context: int) -> None:
        self.model = model
        self.capacity = EngineCapacity(
            max_context, max_context, limits.sequences, model.spec.hidden_size
        )
        self.activity = Activity()
        self._limits = limits
        self._turns = TokenBudget(limits.tokens, limits.urgent_tokens)
        self._waiting: dict[int, OrderedDict[str, Request]] = defaultdict(OrderedDict)

    @property
    def has_work(self) -> bool:
        return any(self._waiting.values())

    @property
    def could_take_more(self) -> bool:
        requests = (request for line in self._waiting.values() for request in line.values())
        return self._limits.could_take_more([(r.priority, len(r.prompt)) for r in requests])

    @torch.inference_mode()
    def warm_up(self) -> None:
        self.model.embed([[0, 0]])

    def add(self, request: Request) -> None:
        """Raises RequestError if the request can never run."""
        require_known_tokens(request.prompt, self.model.spec.vocab_size, "input")
        if not 0 < len(request.prompt) <= self.capacity.max_context:
            raise RequestError("invalid_input", "The input has no tokens, or too many.")
        self._waiting[request.priority][request.id] = request

    def abort(self, request_id: str) -> None:
        for line in self._waiting.values():
            line.pop(request_id, None)

    def take_failures(self) -> dict[str, RequestError]:
        return {}  # whatever can fail does so when it is added

    @torch.inference_mode()
    def step(self) -> list[Vector]:
        requests = sorted(self._choose(), key=lambda request: len(request.prompt))
        self.activity = Activity(sequences=len(requests), tokens=self._turns.spent.total())
        if not requests:
            return []
        vectors = self.model.embed([request.prompt for request in requests]).cpu().numpy()
        return [Vector(r.id, vector.tobytes()) for r, vector in zip(requests, vectors, strict=True)]

    def describe(self) -> str:
        sizes = f"{self.model.spec.hidden_size} dimensions, context {self.capacity.max_context:,}"
        return f"{describe(self.model.backend)}, embeddings of {sizes}"

    def _choose(self) -> Iterator[Request]:
        """A text is never split, so the last of a step may pass its budget."""
        turns, count = self._turns, 0
        for priority in turns.begin_step([p for p, line in self._waiting.items() if line]):
            line = self._waiting[priority]
            while line and turns.budget(priority) > 0 and count < self._limits.sequences:
                _, request = line.popitem(last=False)
                turns.spent[priority] += len(request.prompt)
                count += 1
                yield request
