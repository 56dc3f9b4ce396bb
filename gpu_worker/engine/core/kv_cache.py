"""Allocation of KV cache pages, with reference counts and prefix caching."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from gpu_worker.engine.core.sequence import Sequence


def hash_page(previous: bytes, tokens: list[int]) -> bytes:
    """Hash a full page's tokens together with the hash of the previous page.

    The hash is cryptographic because a collision would give one prompt another prompt's context.
    """
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """The pool of KV cache pages.

    Each page is in one of three states: held by sequences, evictable (unreferenced but still in the
    prefix cache), or blank (unreferenced and not cached).
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._references = [0] * num_pages
        # Free, uncached pages form a stack, so memory already touched is reused before new memory.
        self._blank = list(reversed(range(num_pages)))
        # Free pages that are still in the prefix cache are ordered least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(self._references[page] > 0 for page in pages)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the cached page for each hash, stopping at the first hash that is not cached."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_by_hash.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] += 1
            self._evictable.pop(page, None)

    def cache(self, page: int, page_hash: bytes) -> None:
        """Add a full page to the prefix cache, unless a page with the same hash is there."""
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def release(self, pages: list[int]) -> None:
        # Release the last page first, so that it is evicted first. A prefix is useful without its
        # tail, but a tail is useless without its prefix.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] > 0:
                continue
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._blank.append(page)


def count_missing_pages(pool: BlockPool, sequence: Sequence) -> int:
    """Return how many more pages must be freed before the sequence can be allocated.

    The result is zero or negative if the sequence already fits.
    """
    needed = pool.pages_for(sequence.length) - pool.count_held(_cached_prefix(pool, sequence))
    return needed - pool.num_free


def allocate_pages(pool: BlockPool, sequence: Sequence) -> None:
    """Give the sequence pages for all its tokens, reusing the longest cached prefix."""
    shared = _cached_prefix(pool, sequence)
    pool.share(shared)
    fresh = [pool.allocate() for _ in range(pool.pages_for(sequence.length) - len(shared))]
    sequence.pages, sequence.num_computed_tokens = shared + fresh, len(shared) * pool.page_size
    if sequence.num_cached_tokens is None:
        sequence.num_cached_tokens = min(sequence.num_computed_tokens, len(sequence.request.prompt))


def cache_full_pages(pool: BlockPool, sequence: Sequence, start: int, end: int) -> None:
    """Add the pages that the tokens `start:end` complete to the prefix cache.

    Pages are cached before they are computed, so that requests in the same step share them. That is
    safe because backends write all of a step's keys and values before reading any. A page whose
    last token is still being sampled cannot be hashed yet, and is cached with the sequence's next
    chunk.
    """
    first, known = max(start - 1, 0), min(end, len(sequence.tokens))
    for index in range(first // pool.page_size, known // pool.page_size):
        pool.cache(sequence.pages[index], _page_hash(sequence, index, pool.page_size))


def _cached_prefix(pool: BlockPool, sequence: Sequence) -> list[int]:
    # The cached prefix must end before the first token whose logits are needed. That is the last
    # token, or an earlier one if the prompt's logprobs are requested.
    first_wanted = sequence.unscored.start if sequence.unscored else sequence.length - 1
    indices = range(first_wanted // pool.page_size)
    return pool.find_prefix([_page_hash(sequence, i, pool.page_size) for i in indices])


def _page_hash(sequence: Sequence, index: int, size: int) -> bytes:
    hashes = sequence.page_hashes
    if index == len(hashes):
        previous = hashes[-1] if hashes else hash_page(sequence.request.cache_salt.encode(), [])
        hashes.append(hash_page(previous, sequence.tokens[index * size : (index + 1) * size]))
    return hashes[index]
