"""Allocation of KV cache pages, with prefix caching and sliding windows."""

from array import array
from bisect import bisect_right
from hashlib import blake2b

from gpu_worker.engine.core.block_pool import BlockPool, PageKey
from gpu_worker.engine.core.sequence import HeldPages, Sequence
from gpu_worker.engine.core.states import StateAllocator


def hash_page(previous: bytes, tokens: list[int]) -> bytes:
    """Hash a full page's tokens together with the hash of the previous page.

    The hash is cryptographic because a collision would give one prompt another prompt's context.
    """
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PageAllocator:
    """Gives each sequence a page table for each group of layers, from one pool.

    `windows` has each group's sliding window, or 0 for a group that keeps every token. A group of
    the second kind gets pages for the whole prompt at once. One with a window gets pages as its
    tokens are computed, and gives back those that the window has passed. If the model has
    recurrent layers, each sequence also gets one of `num_states` slots.
    """

    def __init__(
        self, pool: BlockPool, windows: tuple[int, ...] = (0,), num_states: int = 0
    ) -> None:
        self.states = StateAllocator(num_states, pool.page_size) if num_states else None
        self.pool = pool
        self.windows = windows
        self.has_windows = any(windows)
        self._distinct_windows = set(windows) - {0}

    def longest_sequence(self, max_context: int) -> int:
        """Return the most tokens that a sequence can have, with the pool to itself."""

        def pages_needed(length: int) -> int:
            return sum(self._table_length(window, 0, length) for window in self.windows)

        return bisect_right(range(1, max_context + 1), self.pool.num_pages, key=pages_needed)

    def fits_alone(self, sequence: Sequence) -> bool:
        """Return whether a sequence whose images must be computed whole can ever be admitted."""
        needed = sum(self._admitted_length(sequence, window, 0) for window in self.windows)
        return needed <= self.pool.num_pages

    def count_missing(self, sequence: Sequence) -> int:
        """Return how many more pages must be freed before the sequence can be allocated.

        The result is zero or negative if the sequence already fits.
        """
        cached, found, _ = self._cached_prefix(sequence)
        needed = 0
        for window, shared in zip(self.windows, found, strict=True):
            fresh = self._admitted_length(sequence, window, cached) - cached // self.pool.page_size
            needed += fresh + len(shared) - self.pool.count_held(shared)
        missing = needed - self.pool.num_free
        # Any sequence that gives up its pages also frees a state.
        return max(missing, 1) if self.states and not self.states.pool.num_free else missing

    def count_pages(self, sequence: Sequence) -> int:
        pages = sequence.pages
        passed = sum(self._first_page(window, pages.window_end) for window in self.windows)
        return sum(map(len, pages.tables)) - passed

    def count_growth(self, sequence: Sequence, tokens: int) -> int:
        """Return how many more pages a running sequence will hold after `tokens` more tokens."""
        # The keys and values of a sequence's last token are never computed.
        if min(sequence.length + tokens, sequence.max_length - 1) <= sequence.pages.capacity:
            return 0
        return sum(not window or sequence.length <= window for window in self.windows)

    def allocate(self, sequence: Sequence) -> None:
        """Give the sequence its page tables, reusing the longest cached prefix."""
        pool, (cached, tables, branch) = self.pool, self._cached_prefix(sequence)
        for shared in tables:
            pool.share(shared)
        key = self._partial_key(sequence, cached)
        needs_its_logits = sequence.request.shared_length > _first_wanted(sequence)
        if key and not needs_its_logits and (page := pool.take(key)) is not None:
            tables[0].append(page)
            cached = sequence.request.shared_length
        for window, table in zip(self.windows, tables, strict=True):
            table[:0] = [0] * self._first_page(window, cached)
            length = self._admitted_length(sequence, window, cached)
            table += [pool.allocate() for _ in range(length - len(table))]
        sequence.pages = HeldPages(tables, min(map(len, tables)) * pool.page_size, cached)
        sequence.num_computed_tokens = cached
        if self.states:
            self.states.allocate(sequence, cached, branch)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(cached, len(sequence.request.prompt))

    def extend(self, pages: HeldPages, end: int, keep_free: int = 0) -> None:
        """Add pages for the tokens before `end`, for as long as `keep_free` pages are left."""
        pool = self.pool
        while pages.capacity < end:
            short = [t for t in pages.tables if len(t) * pool.page_size == pages.capacity]
            if pool.num_free < len(short) + keep_free:
                return
            for table in short:
                table.append(pool.allocate())
            pages.capacity += pool.page_size

    def slide_windows(self, sequence: Sequence) -> None:
        """Give back the pages that none of the sequence's uncomputed tokens can see."""
        pages, first_page = sequence.pages, self._first_page
        old, new = pages.window_end, sequence.num_computed_tokens
        pages.window_end = new
        for window in self._distinct_windows:
            if (start := first_page(window, old)) < (end := first_page(window, new)):
                for own, table in zip(self.windows, pages.tables, strict=True):
                    if own == window:
                        self.pool.release(table[start:end])

    def release(self, sequence: Sequence) -> None:
        pages, request, size = sequence.pages, sequence.request, self.pool.page_size
        if request.has_successor and request.shared_length <= sequence.num_computed_tokens:
            index = request.shared_length // size
            if key := self._partial_key(sequence, index * size):
                self.pool.cache(pages.tables[0][index], key)
        for window, table in zip(self.windows, pages.tables, strict=True):
            self.pool.release(table[self._first_page(window, pages.window_end) :])
        if self.states:
            self.states.release(sequence)
        pages.tables, pages.capacity, sequence.num_computed_tokens = [], 0, 0

    def cache_full_pages(self, sequence: Sequence, start: int, end: int) -> None:
        """Add the pages that the tokens `start:end` complete to the prefix cache.

        Pages are cached before they are computed, so that requests in the same step share them.
        That is safe because backends write all of a step's keys and values before reading any. A
        page whose last token is still being sampled cannot be hashed yet, and is cached with the
        sequence's next chunk.
        """
        size, request = self.pool.page_size, sequence.request
        # A successor will overwrite what follows the shared tokens.
        lasting = request.shared_length if request.has_successor else len(sequence.tokens)
        for index in range(max(start - 1, 0) // size, min(end, lasting) // size):
            page_hash = _page_hash(sequence, index, size)
            for group, table in enumerate(sequence.pages.tables):
                self.pool.cache(table[index], (page_hash, group))

    def _partial_key(self, sequence: Sequence, start: int) -> PageKey | None:
        """Return the key of the page at `start`, if the request's shared tokens end inside it.

        Such a page is never shared, since each holder writes its own tokens after those.
        """
        size, end = self.pool.page_size, sequence.request.shared_length
        if self.states or self.windows != (0,) or not start < end < start + size:
            return None
        return _hash_tokens(sequence, start, end, size), 0

    def _first_page(self, window: int, position: int) -> int:
        """Return the index of the first page that is kept for the token at `position`."""
        # The previous token is kept even by a window of 1, since its page may not be cached yet.
        return max(position + 1 - max(window, 2), 0) // self.pool.page_size if window else 0

    def _table_length(self, window: int, cached: int, length: int) -> int:
        """Return the number of entries that a table has at admission."""
        whole = self.pool.pages_for(length)
        # With a quarter of a window to spare, a long prompt is not computed a page at a time.
        most = self._first_page(window, cached) + self.pool.pages_for(window + window // 4) + 1
        return min(whole, most) if window else whole

    def _admitted_length(self, sequence: Sequence, window: int, cached: int) -> int:
        # A shortage of pages must not cut a chunk inside an image that is computed whole.
        images_end = sequence.whole_spans[-1].stop if sequence.whole_spans else 0
        usual = self._table_length(window, cached, sequence.length)
        return max(usual, self.pool.pages_for(images_end))

    def _cached_prefix(self, sequence: Sequence) -> tuple[int, list[list[int]], int]:
        """Return the length of the longest cached prefix, and the pages that each group needs.

        The third value is the length that it would have if recurrent states needed no snapshot.
        """
        size, windows, best, branch = self.pool.page_size, self.windows, 0, 0
        found: list[list[int]] = [[] for _ in windows]
        last_missing = [-1] * len(windows)
        for index in range(_first_wanted(sequence) // size):
            page_hash, is_usable = _page_hash(sequence, index, size), True
            for group, window in enumerate(windows):
                if (page := self.pool.find((page_hash, group))) is None:
                    last_missing[group] = index
                found[group].append(page or 0)
                is_usable &= last_missing[group] < self._first_page(window, (index + 1) * size)
            if is_usable:
                branch = index + 1
                best = branch if not self.states or self.states.has_snapshot(page_hash) else best
            elif not windows[0] and last_missing[0] >= 0:
                break
        spans = (slice(self._first_page(window, best * size), best) for window in windows)
        tables = [pages[span] for pages, span in zip(found, spans, strict=True)]
        return best * size, tables, branch * size


def _first_wanted(sequence: Sequence) -> int:
    """Return the first position whose logits are needed, where any cached prefix must end.

    That is the last token, or an earlier one if the prompt's logprobs are requested.
    """
    return sequence.unscored.start if sequence.unscored else sequence.length - 1


def _page_hash(sequence: Sequence, index: int, size: int) -> bytes:
    hashes = sequence.page_hashes
    if index == len(hashes):
        hashes.append(_hash_tokens(sequence, index * size, (index + 1) * size, size))
    return hashes[index]


def _hash_tokens(sequence: Sequence, start: int, end: int, size: int) -> bytes:
    """Hash the tokens of the page at `start`, after those of all earlier pages."""
    request = sequence.request
    salt = request.cache_salt.encode()
    previous = sequence.page_hashes[start // size - 1] if start else hash_page(salt, [])
    # All images of one size have the same tokens, so an image's content counts where it begins.
    for image in request.images:
        if start <= image.start < end:
            previous = hash_page(previous + image.digest, [image.start])
    return hash_page(previous, sequence.tokens[start:end])
