"""Guesses with a smaller model that has the same vocabulary.

It shadows only the sequences that it is asked about, in a cache of its own, so it costs nothing
while the batch is large. It samples with their own settings and draws, to agree more often.
"""

from itertools import takewhile
from operator import eq

from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.kv_cache import BlockPool
from gpu_worker.engine.core.sequence import Chunk, Sequence, sampling
from gpu_worker.engine.executor.model_runner import ModelRunner

CONFIDENCE = 4
# Reading a long prompt pays only for a long answer. So it waits until the answer has shown itself
# to be one: it reads this many tokens for each that has been generated, and each that may follow.
READ_PER_TOKEN = 32


class DraftModel:
    name = "a draft model"

    def __init__(self, runner: ModelRunner, pool: BlockPool, max_tokens: int, cost: float) -> None:
        self.cost = cost
        self.pool = pool
        self._runner = runner
        self._max_tokens = max_tokens  # in a step
        self._shadows: dict[Sequence, Sequence] = {}

    def confidence(self, sequence: Sequence) -> int:
        length, shadow = len(sequence.tokens), self._shadows.get(sequence)
        unread = length - (shadow.computed_tokens if shadow else 0)
        answer = min(length - len(sequence.request.prompt) + 4, sequence.max_length - length)
        return CONFIDENCE if unread <= READ_PER_TOKEN * answer else 0

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for ended in [sequence for sequence in self._shadows if not sequence.pages]:
            self.pool.release(self._shadows.pop(ended).pages)
        shadows = {s: shadow for s, count in wanted.items() if (shadow := self._follow(s, count))}
        guessing = list(shadows.values())
        while guessing:
            guessing = [s for s in self._step(guessing) if s.length < s.max_length]
        guesses = {s: shadow.tokens[len(s.tokens) :] for s, shadow in shadows.items()}
        return {sequence: tokens for sequence, tokens in guesses.items() if tokens}

    def _follow(self, sequence: Sequence, count: int) -> Sequence | None:
        """Its shadow, rid of wrong guesses and with room for `count` more, if there is room."""
        shadow = self._shadows.setdefault(sequence, Sequence(sequence.request, 0, 0, []))
        agreed = sum(takewhile(bool, map(eq, shadow.tokens, sequence.tokens)))
        shadow.computed_tokens = min(shadow.computed_tokens, agreed, len(sequence.tokens) - 1)
        shadow.tokens, shadow.max_length = sequence.tokens.copy(), len(sequence.tokens) + count
        missing = self.pool.pages_for(shadow.max_length) - len(shadow.pages)
        if missing > self.pool.num_free or shadow.max_length > self._runner.model.max_context:
            return None
        shadow.pages += [self.pool.allocate() for _ in range(missing)]
        return shadow

    def _step(self, shadows: list[Sequence]) -> list[Sequence]:
        """Returns those that got a token. The rest go on reading in the model's next step."""
        chunks, budget = [], self._max_tokens
        for shadow in sorted(shadows, key=lambda s: s.length - s.computed_tokens):
            start = shadow.computed_tokens
            end = shadow.computed_tokens = min(shadow.length, start + budget)
            if end > start:
                chunks.append(Chunk(shadow, start, end, samples=end == shadow.length))
                budget -= end - start
        runner, sampled = self._runner, sampling(chunks)
        logits = runner.forward(StepInput.of(chunks, runner.model.backend.device))
        for shadow, token in zip(sampled, runner.sample(logits, sampled).tolist(), strict=True):
            shadow.tokens.append(token)
        return sampled
