"""Proposes speculative tokens with a draft model: a smaller model with the same vocabulary.

The draft model has its own KV cache, and catches up on a sequence only when asked to propose for
it, so steps without speculation do not run it. It samples with each request's own parameters and
random draws, so that it agrees with the main model more often.
"""

from itertools import takewhile
from operator import eq

from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.core.sequence import Chunk, HeldPages, Sequence, sequences_to_sample
from gpu_worker.engine.executor.model_runner import ModelRunner

# Before any evidence, the draft model is trusted as if this many of its tokens had been accepted.
CONFIDENCE = 4
# Prefilling a long prompt in the draft model pays off only for a long answer. So the draft model is
# used only if it has at most this many tokens to prefill per answer token. The answer's length is
# estimated as the tokens generated so far plus 4, or the tokens that may still follow if fewer.
PREFILL_PER_ANSWER_TOKEN = 32


class DraftModel:
    name = "a draft model"

    def __init__(self, runner: ModelRunner, pool: BlockPool, max_tokens: int, cost: float) -> None:
        self.cost = cost
        self.pool = pool
        # Rejected tokens are taken back, so pages behind a window may be needed again.
        self._groups = len(runner.layout.windows)
        self._allocator = PageAllocator(pool, (0,) * self._groups)
        self._runner = runner
        self._max_step_tokens = max_tokens
        self._drafts: dict[Sequence, Sequence] = {}

    def confidence(self, sequence: Sequence) -> int:
        length, draft = len(sequence.tokens), self._drafts.get(sequence)
        uncomputed = length - (draft.num_computed_tokens if draft else 0)
        answer = min(length - len(sequence.request.prompt) + 4, sequence.max_length - length)
        return CONFIDENCE if uncomputed <= PREFILL_PER_ANSWER_TOKEN * answer else 0

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for ended in [sequence for sequence in self._drafts if not sequence.pages]:
            self._allocator.release(self._drafts.pop(ended))
        drafts = {s: draft for s, count in wanted.items() if (draft := self._sync_draft(s, count))}
        unfinished = list(drafts.values())
        while unfinished:
            unfinished = [s for s in self._step(unfinished) if s.length < s.max_length]
        proposals = {s: draft.tokens[len(s.tokens) :] for s, draft in drafts.items()}
        return {sequence: tokens for sequence, tokens in proposals.items() if tokens}

    def _sync_draft(self, sequence: Sequence, count: int) -> Sequence | None:
        """Return the draft model's copy of a sequence, ready for `count` more tokens.

        Rejected speculative tokens are dropped from the copy. Return None if the copy does not fit
        the draft model's cache or context.
        """
        if not (draft := self._drafts.get(sequence)):
            pages = HeldPages([[] for _ in range(self._groups)])
            draft = Sequence(sequence.request, 0, 0, [], pages=pages)
        agreed = sum(takewhile(bool, map(eq, draft.tokens, sequence.tokens)))
        draft.num_computed_tokens = min(draft.num_computed_tokens, agreed, len(sequence.tokens) - 1)
        draft = self._drafts[sequence] = draft.with_tokens(sequence.tokens.copy())
        draft.max_length = len(sequence.tokens) + count
        needed = self._groups * self.pool.pages_for(draft.max_length)
        missing = needed - self._allocator.count_pages(draft)
        if missing > self.pool.num_free or draft.max_length > self._runner.model.max_context:
            return None
        self._allocator.extend(draft.pages, draft.max_length)
        return draft

    def _step(self, drafts: list[Sequence]) -> list[Sequence]:
        """Run the draft model once, and return the sequences that got a new token.

        The other sequences ran out of token budget, and continue their prefill in a later call of
        `propose`.
        """
        chunks, budget = [], self._max_step_tokens
        for draft in sorted(drafts, key=lambda s: s.length - s.num_computed_tokens):
            start = draft.num_computed_tokens
            end = draft.num_computed_tokens = min(draft.length, start + budget)
            if end > start:
                chunks.append(Chunk(draft, start, end, samples=end == draft.length))
                budget -= end - start
        runner, sampled = self._runner, sequences_to_sample(chunks)
        logits = runner.forward(runner.builder.build(chunks, {}))
        tokens = runner.sampler.sample(logits, sampled).tolist()
        for draft, token in zip(sampled, tokens, strict=True):
            draft.tokens.append(token)
        return sampled
