"""The pages of the KV cache: who holds each, and which prefix it stores."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b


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
