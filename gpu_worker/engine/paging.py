"""Gives sequences their pages, and offers the full ones to others with the same prefix."""

from gpu_worker.engine.block_pool import BlockPool, hash_page
from gpu_worker.engine.sequence import Sequence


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
