"""The engine for embedding models and classifiers. Each step takes whole texts, from many jobs."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Backend, describe
from gpu_worker.engine.config.spec import AdaptedSpec, EncoderSpec
from gpu_worker.engine.core.token_budget import TokenBudget
from gpu_worker.engine.errors import RequestError, require_known_tokens
from gpu_worker.engine.models.pooling import Pooler
from gpu_worker.engine.options import Quantization, StepLimits
from gpu_worker.engine.request import Activity, EngineCapacity, Request, Vector


class TextEncoder(Protocol):
    backend: Backend
    implementation: str  # This says whose code runs the layers, for the start-up log.

    @property
    def spec(self) -> EncoderSpec | AdaptedSpec: ...

    def encode(self, requests: Sequence[Request]) -> Tensor:
        """Return a row for each token of texts that are sorted by length, or each text's logits."""


class Embedder:
    @torch.inference_mode()
    def __init__(
        self,
        model: TextEncoder,
        pooler: Pooler | None,
        limits: StepLimits,
        max_context: int,
        quantize: Quantization,
    ) -> None:
        """A classifier has no `pooler`."""
        self.model, self._pooler, self._quantize = model, pooler, quantize
        dimensions = self._compute([Request("", [model.spec.vocab_size // 2] * 2, 0)]).shape[1]
        self.capacity = EngineCapacity(max_context, max_context, limits.sequences, dimensions)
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

    def warm_up(self) -> None:
        """Do nothing, since the model has already run once, to show its dimensions."""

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
        vectors = self._compute(requests).cpu().numpy()
        return [Vector(r.id, vector.tobytes()) for r, vector in zip(requests, vectors, strict=True)]

    def describe(self) -> str:
        model, size = self.model, self.capacity.dimensions
        results = f"embeddings of {size} dimensions" if self._pooler else f"labels {size}"
        facts = [
            describe(model.backend, model.spec.quantization, self._quantize),
            results,
            f"context {self.capacity.max_context:,}",
            f"run by {model.implementation}",
        ]
        return ", ".join(facts)

    def _compute(self, requests: Sequence[Request]) -> Tensor:
        encoded = self.model.encode(requests)
        return self._pooler(encoded, requests) if self._pooler else encoded.float()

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
