"""The engine for embedding models. Each step embeds whole texts, which may be from many jobs."""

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
        self._token_budget = TokenBudget(limits.tokens, limits.urgent_tokens)
        self._waiting: dict[int, OrderedDict[str, Request]] = defaultdict(OrderedDict)

    @property
    def has_work(self) -> bool:
        return any(self._waiting.values())

    @property
    def should_wait_for_more(self) -> bool:
        requests = (request for queue in self._waiting.values() for request in queue.values())
        return self._limits.should_wait_for_more([(r.priority, len(r.prompt)) for r in requests])

    @torch.inference_mode()
    def warm_up(self) -> None:
        self.model.embed([[0, 0]])

    def add(self, request: Request) -> None:
        """Queue a request, or raise RequestError if the request can never run."""
        require_known_tokens(request.prompt, self.model.spec.vocab_size, "input")
        if not 0 < len(request.prompt) <= self.capacity.max_context:
            raise RequestError("invalid_input", "The input has no tokens, or too many.")
        self._waiting[request.priority][request.id] = request

    def abort(self, request_id: str) -> None:
        for queue in self._waiting.values():
            queue.pop(request_id, None)

    def take_failures(self) -> dict[str, RequestError]:
        # `add` rejects a bad request at once, so there are no later failures to report.
        return {}

    @torch.inference_mode()
    def step(self) -> list[Vector]:
        requests = sorted(self._schedule(), key=lambda request: len(request.prompt))
        self.activity = Activity(sequences=len(requests), tokens=self._token_budget.spent.total())
        if not requests:
            return []
        vectors = self.model.embed([request.prompt for request in requests]).cpu().numpy()
        return [Vector(r.id, vector.tobytes()) for r, vector in zip(requests, vectors, strict=True)]

    def describe(self) -> str:
        sizes = f"{self.model.spec.hidden_size} dimensions, context {self.capacity.max_context:,}"
        return f"{describe(self.model.backend, None, self.model.quantize)}, embeddings of {sizes}"

    def _schedule(self) -> Iterator[Request]:
        """Take the next step's requests from the queues, which share the token budget by priority.

        A text is never split across steps, so a step may go over the budget.
        """
        token_budget, count = self._token_budget, 0
        for priority in token_budget.begin_step([p for p, queue in self._waiting.items() if queue]):
            queue = self._waiting[priority]
            while queue and token_budget.available(priority) > 0 and count < self._limits.sequences:
                _, request = queue.popitem(last=False)
                token_budget.spent[priority] += len(request.prompt)
                count += 1
                yield request
