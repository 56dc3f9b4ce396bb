"""A pool of pages, with reference counts and a prefix cache that evicts the least recently used."""

from collections import OrderedDict
from collections.abc import Iterable

# A page in the prefix cache is known by the hash of its tokens, and by its group of layers.
PageKey = tuple[bytes, int]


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
        self._page_by_hash: dict[PageKey, int] = {}
        self._hash_by_page: dict[int, PageKey] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(self._references[page] > 0 for page in pages)

    def find(self, page_hash: PageKey) -> int | None:
        return self._page_by_hash.get(page_hash)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._references[page] = 1
        return page

    def take(self, page_hash: PageKey) -> int | None:
        """Remove a page that nobody holds from the prefix cache, for the caller to write to."""
        if (page := self._page_by_hash.pop(page_hash, None)) is not None:
            del self._hash_by_page[page], self._evictable[page]
            self._references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] += 1
            self._evictable.pop(page, None)

    def cache(self, page: int, page_hash: PageKey) -> None:
        """Add a page to the prefix cache, unless it or a page with the same hash is there."""
        if page_hash not in self._page_by_hash and page not in self._hash_by_page:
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
