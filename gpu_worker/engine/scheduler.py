"""Chooses the tokens of each step. Plain Python, so that it is tested without a model.

Prefill, chunked prefill and decode are one thing here: a sequence has tokens that are not computed
yet, and gets as many of them as the step's budget allows.
"""

from bisect import insort
from itertools import count

from gpu_worker.engine.block_pool import BlockPool, hash_page
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Output, Request
from gpu_worker.engine.sequence import Chunk, Sequence, sampling


class Scheduler:
    def __init__(
        self, pool: BlockPool, *, max_batch_size: int, max_batch_tokens: int, max_context: int
    ) -> None:
        self.pool = pool
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens
        self.max_context = max_context
        self.waiting: list[Sequence] = []  # by priority, then arrival
        self.running: list[Sequence] = []  # in order of admission; only the last can be in prefill
        self._sequences: dict[str, Sequence] = {}
        self._arrivals = count()

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    @property
    def max_length(self) -> int:
        return min(self.max_context, self.pool.num_pages * self.pool.page_size)

    def add(self, request: Request) -> None:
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
        sequence = Sequence(request, next(self._arrivals), max_length, tokens)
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
        for sequence in [s for s in self.running if s.length >= s.max_length]:
            self._release(sequence)  # its last token is on its way
        self._grow_running()
        chunks: list[Chunk] = []
        budget = self.max_batch_tokens
        while budget > 0 and (len(chunks) < len(self.running) or self._admit_next()):
            chunk = self._advance(self.running[len(chunks)], budget)
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        return chunks

    def update(self, chunks: list[Chunk], tokens: list[int]) -> list[Output]:
        """Take one new token for each chunk that samples."""
        outputs = []
        for sequence, token in zip(sampling(chunks), tokens, strict=True):
            if self._sequences.get(sequence.request.id) is not sequence:
                continue  # it ended or was removed after this step was planned
            reason = sequence.append(token)
            outputs.append(Output(sequence.request.id, token, reason, sequence.cached_tokens or 0))
            if reason:
                self.remove(sequence.request.id)
        return outputs

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda s: (s.request.priority, s.arrival))

    def _grow_running(self) -> None:
        """Give a page to each sequence that has filled its last, preempting others if need be.

        The sequence that would be preempted last fits the pool alone, so some work always ends.
        """
        page_size = self.pool.page_size
        for sequence in [s for s in self.running if s.length > len(s.pages) * page_size]:
            while sequence.pages and self.pool.num_free == 0:
                self._preempt(
                    max(self.running, key=lambda s: (s.request.priority, -s.computed_tokens))
                )
            if sequence.pages:
                sequence.pages.append(self.pool.allocate())

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._enqueue(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed_tokens = [], 0

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        sequence, pool = self.waiting[0], self.pool
        # The last token is always computed, because the next one is sampled from it.
        shared = pool.find_prefix(self._hash_pages(sequence, sequence.length - 1))
        num_pages = pool.pages_for(sequence.length)
        # Without a spare page for each running sequence, this one would be preempted at once.
        if num_pages - pool.count_held(shared) + len(self.running) > pool.num_free:
            return False
        pool.share(shared)
        sequence.pages = shared + [pool.allocate() for _ in range(num_pages - len(shared))]
        sequence.computed_tokens = len(shared) * pool.page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed_tokens, len(sequence.request.prompt))
        self.running.append(self.waiting.pop(0))
        return True

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.computed_tokens
        end = sequence.computed_tokens = min(sequence.length, start + budget)
        # Pages are offered before they are computed, so that requests which arrive together share
        # them. Backends write all of a step's keys and values before they read any. A page
        # that ends in a pending token cannot be named yet, and is offered one step later.
        first, known = max(start - 1, 0), min(end, len(sequence.tokens))
        for index in range(first // self.pool.page_size, known // self.pool.page_size):
            self.pool.cache(sequence.pages[index], self._hash_page(sequence, index))
        if samples := end == sequence.length:
            sequence.pending += 1
        return Chunk(sequence, start, end, samples)

    def _hash_pages(self, sequence: Sequence, num_tokens: int) -> list[bytes]:
        return [self._hash_page(sequence, i) for i in range(num_tokens // self.pool.page_size)]

    def _hash_page(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.page_hashes, self.pool.page_size
        if index == len(hashes):
            previous = hashes[-1] if hashes else hash_page(sequence.request.cache_salt.encode(), [])
            hashes.append(hash_page(previous, sequence.tokens[index * size : (index + 1) * size]))
        return hashes[index]
