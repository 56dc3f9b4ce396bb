"""Keeps an engine as full as a worker does while it drains a long backlog."""

import random
from collections.abc import Iterator
from dataclasses import replace

from gpu_worker.engine.engine import Engine
from gpu_worker.engine.request import Output, Request, Sampling

NORMAL_PRIORITY = 2


class SteadyBacklog:
    """Replaces each request that ends, so that most steps mix prefills with decodes."""

    def __init__(self, engine: Engine, sampling: Sampling, prompt: int, answer: int) -> None:
        self._engine, self._sampling = engine, sampling
        self._prompt, self._answer = prompt, answer
        self._random, self._added = random.Random(0), 0
        # The first answers have all lengths, so that the requests do not end in waves.
        for _ in range(engine.capacity.slots):
            engine.add(self._request(self._random.randint(1, answer)))
        self._missing = max(engine.capacity.slots // 16, 1)

    def arrivals(self) -> list[Request]:
        """Return the requests to add before the next step."""
        requests = [self._request(self._answer) for _ in range(self._missing)]
        self._missing = 0
        return requests

    def step(self, arrivals: list[Request]) -> list[Output]:
        for request in arrivals:
            self._engine.add(request)
        return self._engine.step()

    def note(self, outputs: list[Output]) -> int:
        """Note a step's outputs, and return how many requests it ended."""
        self._missing += (ended := sum(output.finish_reason is not None for output in outputs))
        return ended

    def run(self, requests: int) -> Iterator[list[Output]]:
        """Yield each step's outputs, until this many more requests have ended."""
        while requests > 0:
            yield (outputs := self.step(self.arrivals()))
            requests -= self.note(outputs)

    def _request(self, answer: int) -> Request:
        self._added += 1
        prompt = self._random.choices(range(self._engine.model.spec.vocab_size), k=self._prompt)
        sampling = replace(self._sampling, seed=self._added)
        return Request(str(self._added), prompt, answer, sampling, priority=NORMAL_PRIORITY)
