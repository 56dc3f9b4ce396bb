"""Chooses the tokens of each step. Plain Python, so that it is tested without a model.

Prefill, chunked prefill and decode are one thing here: a sequence has tokens that are not computed
yet, and gets as many of them as the step's budget allows.
"""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count, pairwise

from gpu_worker.engine.core import kv_cache
from gpu_worker.engine.core.kv_cache import BlockPool
from gpu_worker.engine.core.sequence import Chunk, Sequence, decodes_first
from gpu_worker.engine.core.token_budget import PATIENCE, TokenBudget
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.options import StepLimits
from gpu_worker.engine.request import URGENT, Output, Request


@dataclass
class ScheduledStep:
    chunks: list[Chunk] = field(default_factory=list)
    short_of_pages: list[int] = field(default_factory=list)  # priorities
    scored_rows: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, pool: BlockPool, limits: StepLimits, max_context: int) -> None:
        self.pool = pool
        self.limits = limits
        self.max_context = max_context
        self.turns = TokenBudget(limits.tokens, limits.urgent_tokens)
        self.waiting: list[Sequence] = []  # by priority, then arrival
        # Those with pages, in order of admission. One that loses its place in the step to a higher
        # priority keeps them for as long as it can.
        self.running: list[Sequence] = []
        self.plan = ScheduledStep()  # of the latest step
        self._sequences: dict[str, Sequence] = {}
        self._arrivals = count()

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    @property
    def could_take_more(self) -> bool:
        return self.limits.could_take_more([(s.priority, s.length) for s in self.waiting])

    @property
    def max_length(self) -> int:
        return min(self.max_context, self.pool.num_pages * self.pool.page_size)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        """Queue a request. Its answer is cut short where the context or the cache ends."""
        tokens = request.prompt + request.generated
        length, capacity = len(tokens), self.pool.num_pages * self.pool.page_size
        if length == 0:
            raise RequestError("invalid_prompt", "The prompt has no tokens.")
        for limit, name in ((self.max_context, "context"), (capacity, "KV cache")):
            if length >= limit:
                raise RequestError(
                    "context_length_exceeded",
                    f"The prompt has {length} tokens, and the {name} holds {limit} "
                    "including the answer.",
                )
        max_length = min(len(request.prompt) + request.max_tokens, self.max_length)
        sequence = Sequence(
            request, next(self._arrivals), max_length, tokens, constraint=constraint
        )
        self._sequences[request.id] = sequence
        self._enqueue(sequence)

    def remove(self, request_id: str) -> None:
        """Forget a request, if it is still here, and free its pages."""
        if sequence := self._sequences.pop(request_id, None):
            if sequence.pages:
                self._release(sequence)
            elif sequence.length < sequence.max_length:
                self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Plan a step, which the caller must compute whole and then pass to `update`.

        One more step may be planned before that. Steps are computed in order, so a page that one
        still reads can be given away for the next.
        """
        for ending in [s for s in self.running if s.length >= s.max_length]:
            self._release(ending)  # its last token is on its way
        self.plan = plan = ScheduledStep()
        self._grow_running()
        turns = self.turns
        for priority in turns.begin_step({s.priority for s in self.running + self.waiting}):
            line, budget = self._line(priority, plan), turns.budget(priority)
            while budget > 0 and self._has_room(plan) and (sequence := next(line, None)):
                logits_left = self.limits.sampled_rows - plan.scored_rows
                size = min(budget, logits_left) if sequence.unscored else budget
                plan.chunks.append(chunk := self._advance(sequence, size))
                plan.scored_rows += len(chunk.scored)
                turns.spent[priority] += chunk.size
                budget -= chunk.size
        return decodes_first(plan.chunks)

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """How many of them fit after a sequence's chunk. They take only pages that are spare."""
        pool, known = self.pool, len(sequence.tokens)
        end = min(known + guesses, sequence.max_length - 1)
        while len(sequence.pages) < pool.pages_for(end) and pool.num_free > len(self.running):
            sequence.pages.append(pool.allocate())
        return min(end, len(sequence.pages) * pool.page_size) - known

    def update(self, chunks: list[Chunk], tokens: list[int]) -> list[Output]:
        """Take the tokens that the step sampled."""
        sampled = [chunk for chunk in chunks if chunk.samples]
        spans = list(pairwise(accumulate((chunk.num_samples for chunk in sampled), initial=0)))
        if len(tokens) != (spans[-1][1] if spans else 0):
            raise ValueError("The step has not one token for each sampled row")
        return [
            output
            for chunk, (start, end) in zip(sampled, spans, strict=True)
            for output in self._accept(chunk, tokens[start:end])
        ]

    def force(self, sequence: Sequence, tokens: list[int]) -> Iterator[Output]:
        """Add tokens that leave no choice. One that is being sampled in their place is dropped."""
        for token in tokens:
            if self._holds(sequence):
                sequence.pending = 1
                yield self._append(sequence, token)

    def _accept(self, chunk: Chunk, tokens: list[int]) -> Iterator[Output]:
        """The first token, and one more for each guess that is right."""
        sequence = chunk.sequence
        if not self._holds(sequence) or len(sequence.tokens) > chunk.end - len(chunk.guesses):
            return  # since this step was planned, it has ended, gone or been forced on
        for token, guess in zip(tokens, (*chunk.guesses, None), strict=True):
            yield (output := self._append(sequence, token))
            if output.finish_reason or token != guess:
                return
            self._advance(sequence, 1)  # as a guess, it has been computed already

    def _append(self, sequence: Sequence, token: int) -> Output:
        if reason := sequence.append(token):
            self.remove(sequence.request.id)
        return Output(sequence.request.id, token, reason, sequence.cached_tokens or 0)

    def _holds(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.request.id) is sequence

    def _has_room(self, plan: ScheduledStep) -> bool:
        limits = self.limits
        return len(plan.chunks) < limits.sequences and plan.scored_rows < limits.sampled_rows

    def _line(self, priority: int, plan: ScheduledStep) -> Iterator[Sequence]:
        """Those that run, and then those that wait, each admitted as it is asked for."""
        line = [s for s in self.running + self.waiting if s.priority == priority]
        for sequence in self.turns.short_first(line) if priority == URGENT else line:
            if sequence.pages:
                yield sequence
            elif plan.short_of_pages and not self._may_pass(priority, plan):
                continue
            elif self._make_room(sequence, plan):
                self._admit(sequence)
                yield sequence
            else:
                plan.short_of_pages.append(priority)

    def _may_pass(self, priority: int, plan: ScheduledStep) -> bool:
        """Pages that come free are kept for the first that lacked them.

        Only urgent work passes an overdue priority, and only while it is not alone in the way.
        """
        is_in_the_way = {s.priority for s in self.running} == {URGENT}
        return priority == URGENT and URGENT not in plan.short_of_pages and not is_in_the_way

    def _make_room(self, sequence: Sequence, plan: ScheduledStep) -> bool:
        """Takes pages from lower priorities, if those can be enough."""

        def shortfall() -> int:
            # Without a spare page for each running sequence, this one would be preempted at once.
            return kv_cache.shortfall(self.pool, sequence) + len(self.running)

        if shortfall() <= 0:
            return True
        planned = {chunk.sequence for chunk in plan.chunks}
        lower = [s for s in self.running if s.priority > sequence.priority and s not in planned]
        victims = sorted((s for s in lower if not s.is_safe), key=_dispensability)
        while 0 < shortfall() <= sum(len(s.pages) + 1 for s in victims):
            self._preempt(victims.pop())
        return shortfall() <= 0

    def _admit(self, sequence: Sequence) -> None:
        is_first = all(s.priority != sequence.priority for s in self.running)
        if is_first and self.turns.is_overdue(sequence.priority):
            sequence.safe_until = sequence.length + PATIENCE  # or its turn might yield no token
        kv_cache.give_pages(self.pool, sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.computed_tokens
        end = sequence.computed_tokens = min(sequence.length, start + budget)
        kv_cache.offer_pages(self.pool, sequence, start, end)
        if samples := end == sequence.length:
            sequence.pending += 1
        scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
        sequence.scored_tokens += len(scored)
        return Chunk(sequence, start, end, samples, scored=scored)

    def _grow_running(self) -> None:
        """Give pages to each sequence that has outgrown its own, preempting others if need be.

        The sequence that would be preempted last fits the pool alone, so some work always ends.
        """
        page_size = self.pool.page_size
        for sequence in [s for s in self.running if s.length > len(s.pages) * page_size]:
            while 0 < len(sequence.pages) * page_size < sequence.length:
                if self.pool.num_free:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self._preempt(max(self.running, key=_dispensability))

    def _preempt(self, sequence: Sequence) -> None:
        self.plan.preemptions += 1
        self._release(sequence)
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda s: (s.priority, s.arrival))

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed_tokens = [], 0


def _dispensability(sequence: Sequence) -> tuple[bool, int, int]:
    """The lowest priority with the least work done is the first to lose its pages."""
    return not sequence.is_safe, sequence.priority, -sequence.computed_tokens
