"""The pages of the KV cache: who holds each, and which prefix it stores."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from gpu_worker.engine.core.sequence import Sequence


def hash_page(previous: bytes, tokens: list[int]) -> bytes:
    """Name a full page by all the tokens up to its end.

    The hash is cryptographic because a collision would hand one prompt another's context.
    """
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Every page is exactly one of: held (references > 0), evictable (cached), or blank."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._references = [0] * num_pages
        # A stack, so that memory already touched is reused before more is paid for.
        self._blank = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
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
        """The cached pages for the longest run of leading hashes."""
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
        """Offer a full page to other sequences, unless an equal one is on offer already."""
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is of use without its tail, but not the other way round.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] > 0:
                continue
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._blank.append(page)


def shortfall(pool: BlockPool, sequence: Sequence) -> int:
    """How many more pages must be free before it can be given all of its own."""
    needed = pool.pages_for(sequence.length) - pool.count_held(_cached_prefix(pool, sequence))
    return needed - pool.num_free


def give_pages(pool: BlockPool, sequence: Sequence) -> None:
    shared = _cached_prefix(pool, sequence)
    pool.share(shared)
    own = [pool.allocate() for _ in range(pool.pages_for(sequence.length) - len(shared))]
    sequence.pages, sequence.computed_tokens = shared + own, len(shared) * pool.page_size
    if sequence.cached_tokens is None:
        sequence.cached_tokens = min(sequence.computed_tokens, len(sequence.request.prompt))


def offer_pages(pool: BlockPool, sequence: Sequence, start: int, end: int) -> None:
    """Those that the tokens `start:end` fill.

    They are offered before they are computed, so that requests which arrive together share them.
    Backends write all of a step's keys and values before they read any. A page that ends in a
    pending token cannot be named yet, and is offered with the sequence's next chunk.
    """
    first, known = max(start - 1, 0), min(end, len(sequence.tokens))
    for index in range(first // pool.page_size, known // pool.page_size):
        pool.cache(sequence.pages[index], _page_hash(sequence, index, pool.page_size))


def _cached_prefix(pool: BlockPool, sequence: Sequence) -> list[int]:
    # A token whose logits are wanted is always computed. The last one's are.
    first_wanted = sequence.unscored.start if sequence.unscored else sequence.length - 1
    indices = range(first_wanted // pool.page_size)
    return pool.find_prefix([_page_hash(sequence, i, pool.page_size) for i in indices])


def _page_hash(sequence: Sequence, index: int, size: int) -> bytes:
    hashes = sequence.page_hashes
    if index == len(hashes):
        previous = hashes[-1] if hashes else hash_page(sequence.request.cache_salt.encode(), [])
        hashes.append(hash_page(previous, sequence.tokens[index * size : (index + 1) * size]))
    return hashes[index]
