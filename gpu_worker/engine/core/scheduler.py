"""The scheduler, which decides the tokens that each step computes.

Prefill, chunked prefill and decode are handled alike: a sequence has tokens that are not computed
yet, and gets as many of them as the step's token budget allows. The scheduler is plain Python, so
it is tested without a model.
"""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.core.sequence import Chunk, Sequence, sort_decodes_first
from gpu_worker.engine.core.token_budget import MAX_SKIPPED_STEPS, TokenBudget
from gpu_worker.engine.errors import RequestError, require_prompt_fits
from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.options import StepLimits
from gpu_worker.engine.request import URGENT, Output, Request

# A sequence is admitted only if it leaves the running sequences pages for this many more tokens.
# Otherwise their growth would soon preempt it.
LOOKAHEAD_TOKENS = 16


@dataclass
class ScheduledStep:
    chunks: list[Chunk] = field(default_factory=list)
    # These priorities had a sequence that could not be admitted for lack of pages.
    short_of_pages: list[int] = field(default_factory=list)
    scored_rows: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, allocator: PageAllocator, limits: StepLimits, max_context: int) -> None:
        self.allocator = allocator
        self.pool = allocator.pool
        self.limits = limits
        self.max_context = max_context
        # This is below `max_context` if the KV cache is small.
        self.max_length = allocator.longest_sequence(max_context)
        self.token_budget = TokenBudget(limits.tokens, limits.urgent_tokens)
        # Waiting sequences hold no pages, and are sorted by priority and then by arrival.
        self.waiting: list[Sequence] = []
        # Running sequences hold pages, and are in order of admission. A sequence that a higher
        # priority displaces from a step keeps its pages until it is preempted.
        self.running: list[Sequence] = []
        self.last_step = ScheduledStep()
        self._sequences: dict[str, Sequence] = {}
        self._arrivals = count()

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    @property
    def should_wait_for_more(self) -> bool:
        return self.limits.should_wait_for_more([(s.priority, s.length) for s in self.waiting])

    def add(
        self, request: Request, constraint: Constraint | None = None, images: Iterable[Any] = ()
    ) -> None:
        """Queue a request, or raise RequestError if its prompt is empty or too long.

        The answer is cut short where the prompt and answer would outgrow the context or KV cache.
        """
        tokens = request.prompt + request.generated
        if not tokens:
            raise RequestError("invalid_prompt", "The prompt has no tokens.")
        require_prompt_fits(len(tokens), self.max_context, self.max_length)
        max_length = min(len(request.prompt) + request.max_tokens, self.max_length)
        # A request that continues an answer goes first, while its pages are still in the cache.
        arrival = next(self._arrivals) - bool(request.generated) * 2**62
        sequence = Sequence(request, arrival, max_length, tokens, constraint=constraint)
        sequence.attach(images)
        if sequence.whole_spans and not self.allocator.fits_alone(sequence):
            raise RequestError("context_length_exceeded", "The KV cache cannot hold these images.")
        self._sequences[request.id] = sequence
        self._enqueue(sequence)

    def remove(self, request_id: str) -> None:
        """Drop a request and free its pages. An unknown id is ignored."""
        if sequence := self._sequences.pop(request_id, None):
            sequence.is_active = False
            if sequence.pages:
                self._release(sequence)
            elif sequence in self.waiting:
                self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Schedule a step. The caller must compute all of its chunks and then call `update`.

        The caller may schedule one more step before that `update`. Steps are computed in order, so
        a page that one step still reads can safely be reassigned in the next.
        """
        self.last_step = step = ScheduledStep()
        self._update_pages()
        token_budget = self.token_budget
        priorities = {s.priority for s in self.running + self.waiting}
        for priority in token_budget.begin_step(priorities):
            # Sequences that were preempted for an earlier priority have moved to `waiting`.
            queue = self.running + self.waiting
            if len(priorities) > 1:
                queue = [s for s in queue if s.priority == priority]
            if priority == URGENT:
                queue = token_budget.short_first(queue)
            budget = token_budget.available(priority)
            most = max(0, min(budget, self.limits.sequences - len(step.chunks)))
            decodes = self._advance_decodes(queue[:most])
            step.chunks += decodes
            token_budget.spent[priority] += len(decodes)
            budget -= len(decodes)
            rest = self._admit_in_order(queue[len(decodes) :], priority, step)
            while budget > 0 and self._has_capacity(step) and (sequence := next(rest, None)):
                size = budget
                if unscored := sequence.unscored:
                    end = unscored.start + self.limits.sampled_rows - step.scored_rows
                    size = min(size, end - sequence.num_computed_tokens)
                step.chunks.append(chunk := self._advance(sequence, size))
                step.scored_rows += len(chunk.scored)
                token_budget.spent[priority] += chunk.size
                budget -= chunk.size
        return sort_decodes_first(step.chunks)

    def reserve_speculative(self, sequence: Sequence, num_tokens: int) -> int:
        """Reserve pages for speculative tokens, and return how many of `num_tokens` fit.

        Speculative tokens never cause a preemption, and leave a free page per running sequence.
        """
        known = len(sequence.tokens)
        end = min(known + num_tokens, sequence.max_length - 1)
        self.allocator.extend(sequence.pages, end, keep_free=len(self.running))
        return min(end, sequence.pages.capacity) - known

    def update(self, chunks: list[Chunk], tokens: list[int]) -> list[Output]:
        """Append the tokens that a step sampled to their sequences, and return the outputs."""
        outputs: list[Output] = []
        row = 0
        for chunk in chunks:
            if not chunk.samples:
                continue
            sequence = chunk.sequence
            if chunk.speculative_tokens:
                outputs += self._accept_speculated(chunk, tokens[row : row + chunk.num_samples])
                row += chunk.num_samples
                continue
            # Since this step was scheduled, the sequence may have finished, been removed, or had
            # tokens forced by its grammar.
            if sequence.is_active and len(sequence.tokens) == chunk.end:
                outputs.append(self._append(sequence, tokens[row]))
            row += 1
        if row != len(tokens):
            raise ValueError("The step needs exactly one token for each sampled row")
        return outputs

    def append_forced(self, sequence: Sequence, tokens: list[int]) -> Iterator[Output]:
        """Append tokens that a grammar forces.

        If a step is already sampling a token for the same position, `update` drops that sample.
        """
        for token in tokens:
            if sequence.is_active:
                sequence.num_pending_tokens = 1
                yield self._append(sequence, token)

    def _accept_speculated(self, chunk: Chunk, tokens: list[int]) -> Iterator[Output]:
        """Append sampled tokens, stopping after the first that differs from the speculative one."""
        sequence = chunk.sequence
        for token, speculated in zip(tokens, (*chunk.speculative_tokens, None), strict=True):
            yield (output := self._append(sequence, token))
            if output.finish_reason or token != speculated:
                return
            # The accepted token's keys and values were already computed in this step.
            self._advance(sequence, 1)

    def _append(self, sequence: Sequence, token: int) -> Output:
        request, reason = sequence.request, None
        sequence.tokens.append(token)
        sequence.num_pending_tokens -= 1
        if (is_end := token in request.end_tokens) or len(sequence.tokens) >= sequence.max_length:
            reason = "stop" if is_end else "length"
            self.remove(request.id)
        # This runs for every token, and a named tuple's own constructor takes twice as long.
        return tuple.__new__(
            Output, (request.id, token, reason, sequence.num_cached_tokens or 0, ())
        )

    def _has_capacity(self, step: ScheduledStep) -> bool:
        limits = self.limits
        return len(step.chunks) < limits.sequences and step.scored_rows < limits.sampled_rows

    def _admit_in_order(
        self, queue: list[Sequence], priority: int, step: ScheduledStep
    ) -> Iterator[Sequence]:
        """Yield one priority's sequences, and admit those that are waiting.

        A waiting sequence gets its KV pages only when the caller asks for it. If it cannot get
        them, this priority admits no more sequences in this step.
        """
        for sequence in queue:
            if sequence.pages:
                yield sequence
            elif step.short_of_pages and not self._may_overtake(priority, step):
                continue
            elif self._free_pages_for(sequence, step):
                self._admit(sequence)
                yield sequence
            else:
                step.short_of_pages.append(priority)

    def _may_overtake(self, priority: int, step: ScheduledStep) -> bool:
        """Return whether `priority` may still admit sequences after one failed to get KV pages.

        Normally it may not, so that free pages build up for the blocked sequence. The top priority
        (URGENT) may overtake a lower one, but not while only urgent sequences are running, because
        a stream of urgent requests could then keep the pages forever.
        """
        only_urgent_is_running = {s.priority for s in self.running} == {URGENT}
        urgent_lacked_pages = URGENT in step.short_of_pages
        return priority == URGENT and not urgent_lacked_pages and not only_urgent_is_running

    def _free_pages_for(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """Return whether the sequence fits, preempting lower priorities if that frees enough."""
        allocator = self.allocator

        def missing_pages() -> int:
            missing = allocator.count_missing(sequence)
            if missing + len(self.running) * len(allocator.windows) <= 0:
                return missing
            return missing + sum(allocator.count_growth(s, LOOKAHEAD_TOKENS) for s in self.running)

        def pages_gained(victim: Sequence) -> int:
            return allocator.count_pages(victim) + allocator.count_growth(victim, LOOKAHEAD_TOKENS)

        if missing_pages() <= 0:
            return True
        if all(s.priority <= sequence.priority for s in self.running):
            return False
        scheduled = {chunk.sequence for chunk in step.chunks}
        lower = [s for s in self.running if s.priority > sequence.priority and s not in scheduled]
        victims = sorted((s for s in lower if not s.is_protected), key=_preemption_order)
        while 0 < missing_pages() <= sum(map(pages_gained, victims)):
            self._preempt(victims.pop())
        return missing_pages() <= 0

    def _admit(self, sequence: Sequence) -> None:
        is_first = all(s.priority != sequence.priority for s in self.running)
        if is_first and self.token_budget.is_starved(sequence.priority):
            # This priority has gone many steps without tokens, so protect the sequence for a while.
            # Otherwise a higher priority might preempt it before it yields a token.
            sequence.protected_until = sequence.length + MAX_SKIPPED_STEPS
        self.allocator.allocate(sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _advance_decodes(self, queue: list[Sequence]) -> list[Chunk]:
        """Do as `_advance` does for the leading sequences that have just one token to compute.

        These are nearly all of a step's sequences, so this loop makes as few calls as it can.
        """
        chunks, page_size = [], self.pool.page_size
        for sequence in queue:
            start = sequence.num_computed_tokens
            if (
                not start
                or (end := start + 1) != len(sequence.tokens) + sequence.num_pending_tokens
            ):
                break
            sequence.num_computed_tokens = end
            sequence.num_pending_tokens += 1
            if end % page_size < 2:
                self.allocator.cache_full_pages(sequence, start, end)
            chunks.append(Chunk(sequence, start, end, True))
        return chunks

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_computed_tokens
        end = min(sequence.length, start + budget, *sequence.pages.snapshots[:1])
        end = next(
            (span.stop for span in sequence.whole_spans if span.start < end < span.stop), end
        )
        self.allocator.extend(sequence.pages, end)
        end = sequence.num_computed_tokens = min(end, sequence.pages.capacity)
        self.allocator.cache_full_pages(sequence, start, end)
        if samples := end == sequence.length:
            sequence.num_pending_tokens += 1
        scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
        sequence.num_scored_tokens += len(scored)
        return Chunk(sequence, start, end, samples, scored=scored)

    def _update_pages(self) -> None:
        """Free pages that are done with, and give each running sequence a page for its next token.

        If none is free, sequences are preempted. Any one sequence fits in the pool alone, so at
        least one always keeps running.
        """
        allocator = self.allocator
        for s in [s for s in self.running if len(s.tokens) + s.num_pending_tokens >= s.max_length]:
            # The previous step is sampling this sequence's last token.
            self._release(s)
        if allocator.states:
            for sequence in self.running:
                allocator.states.take_snapshot_if_due(sequence)
        if allocator.has_windows:
            for sequence in self.running:
                allocator.slide_windows(sequence)
        for sequence in [s for s in self.running if s.num_computed_tokens == s.pages.capacity]:
            while sequence.pages and sequence.num_computed_tokens == sequence.pages.capacity:
                allocator.extend(sequence.pages, sequence.num_computed_tokens + 1)
                if sequence.num_computed_tokens == sequence.pages.capacity:
                    self._preempt(max(self.running, key=_preemption_order))

    def _preempt(self, sequence: Sequence) -> None:
        self.last_step.preemptions += 1
        self._release(sequence)
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda s: (s.priority, s.arrival))

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.allocator.release(sequence)


def _preemption_order(sequence: Sequence) -> tuple[bool, int, int]:
    """Return a sort key that is largest for the sequence to preempt first.

    Sequences with `is_protected` are preempted last. Among the rest, the lowest priority (highest
    number) goes first, and within a priority the fewest computed tokens.
    """
    return not sequence.is_protected, sequence.priority, -sequence.num_computed_tokens
