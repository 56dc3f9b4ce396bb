"""Penalties and sampling in Triton, with a program for each row of logits and no sort.

A token's weight is its probability divided by that of the likeliest token. Top-k and top-p each
keep the weights above some cutoff, which is found by a search over the cutoff's bits. A search
reads the row many times, so the row is first cut down to a shortlist of the tokens that could be
kept. The highest logits of the kernel's lanes give a cutoff that is surely low enough for that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.sampling.sampler import IN_ANSWER, Filters, Penalties

BLOCK = 2048
SHORTLIST = 2 * BLOCK
WAYS = 8  # Each round of a search tries this many cutoffs.
LOWEST_BITS = tl.constexpr(0x01000000)  # These are the bits of a weight too small to matter.
HIGHEST_BITS = tl.constexpr(0x3F800000)  # These are the bits of 1.0.


def penalize(logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
    vocab_size, table = logits.shape[1], upload(penalties, logits.device)
    grid = len(table), triton.cdiv(vocab_size, BLOCK)
    _penalize[grid](logits, counts, table, vocab_size, IN_ANSWER, BLOCK)


def sample(logits: Tensor, filters: Filters) -> Tensor:
    rows, vocab_size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    listed_logits = logits.new_empty(rows, SHORTLIST)
    listed_tokens = logits.new_empty(rows, SHORTLIST, dtype=torch.int32)
    _sample[(rows,)](
        logits,
        upload(filters, logits.device),
        listed_logits,
        listed_tokens,
        tokens,
        vocab_size,
        SHORTLIST,
        BLOCK,
        WAYS,
        num_warps=16,
    )
    return tokens


@triton.jit
def _penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    VOCAB: tl.constexpr,
    IN_ANSWER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, tokens = table + tl.program_id(0) * 5, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, slot = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64)
    repetition = tl.load(entry + 2).to(tl.float32)
    presence, frequency = tl.load(entry + 3).to(tl.float32), tl.load(entry + 4).to(tl.float32)
    seen = tl.load(counts + slot * VOCAB + tokens, tokens < VOCAB, other=0)
    # Few tokens have occurred, so few logits are read.
    values = tl.load(logits + row * VOCAB + tokens, seen > 0, other=0)
    values = tl.where(values > 0, values / repetition, values * repetition)
    values -= tl.where(seen >= IN_ANSWER, presence + (seen // IN_ANSWER) * frequency, 0)
    tl.store(logits + row * VOCAB + tokens, values, seen > 0)


@triton.jit
def _sample(
    logits: tl.tensor,
    filters: tl.tensor,
    listed_logits: tl.tensor,
    listed_tokens: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    SHORTLIST: tl.constexpr,
    BLOCK: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * VOCAB
    listed_logits += row * SHORTLIST
    listed_tokens += row * SHORTLIST
    filters += row * 5

    peaks, best = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        block = tl.load(logits + first + lanes, first + lanes < VOCAB, other=float("-inf"))
        best = tl.where(block > peaks, first + lanes, best)
        peaks = tl.where(block > peaks, block, peaks)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, best, VOCAB - 1))
    temperature = tl.load(filters)
    if temperature > 0:
        top_k, top_p = tl.load(filters + 1), tl.load(filters + 2)
        has_top_k = (top_k > 0) & (top_k < VOCAB)
        scale = 1.4426950408889634 / temperature  # The factor is log2(e), for exp2.
        source, length, is_listed = logits, tl.full([], VOCAB, tl.int32), tl.zeros([], tl.int1)
        cutoff = tl.full([], LOWEST_BITS, tl.int32).to(tl.float32, bitcast=True)
        goal = top_k
        if (top_p < 1) & ~has_top_k:
            goal = top_p * _total(logits, VOCAB, peak, scale, cutoff, BLOCK)
        if has_top_k | (top_p < 1):
            # The lanes' peaks are some of the tokens. If those above a cutoff reach the goal, all
            # tokens above it do. The margin covers the different rounding of the two sums.
            tl.store(listed_logits + lanes, peaks)
            tl.debug_barrier()
            low_enough = tl.where(has_top_k, goal, goal * 1.0001)
            cutoff = _search(
                listed_logits, BLOCK, peak, scale, cutoff, low_enough, has_top_k, BLOCK, WAYS
            )
            tl.debug_barrier()
            listed = _shortlist(
                logits, listed_logits, listed_tokens, peak, scale, cutoff, VOCAB, SHORTLIST, BLOCK
            )
            tl.debug_barrier()
            is_listed = listed <= SHORTLIST
            if is_listed:
                source, length = listed_logits, listed
            cutoff = _search(source, length, peak, scale, cutoff, goal, has_top_k, BLOCK, WAYS)
            if has_top_k & (top_p < 1):
                goal = top_p * _total(source, length, peak, scale, cutoff, BLOCK)
                cutoff = _search(source, length, peak, scale, cutoff, goal, False, BLOCK, WAYS)
        cutoff = tl.maximum(cutoff, tl.load(filters + 3))
        drawn = _draw(source, length, peak, scale, cutoff, tl.load(filters + 4), BLOCK)
        # Nothing is drawn from logits that are not finite, so those get the greedy token.
        if drawn >= 0:
            token = tl.load(listed_tokens + drawn, is_listed, other=drawn)
    tl.store(tokens + row, token)


@triton.jit
def _weights(
    logits: tl.tensor, indices: tl.tensor, length: tl.tensor, peak: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    block = tl.load(logits + indices, indices < length, other=float("-inf"))
    return tl.exp2((block - peak) * scale)


@triton.jit
def _total(
    logits: tl.tensor,
    length: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, length, BLOCK):
        weights = _weights(logits, first + tl.arange(0, BLOCK), length, peak, scale)
        sums += tl.where(weights >= cutoff, weights, 0)
    return tl.sum(sums)


@triton.jit
def _search(
    logits: tl.tensor,
    length: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    lowest: tl.tensor,
    goal: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
    WAYS: tl.constexpr,
) -> tl.tensor:
    """Return the highest cutoff whose weights reach the goal, or else `lowest`.

    The goal is for the weights' number if `counts` is set, and otherwise for their sum. Positive
    floats sort like their bits, so the result is exact.
    """
    low, high = lowest.to(tl.int32, bitcast=True), tl.full([], HIGHEST_BITS, tl.int32)
    while low < high:
        step = tl.cdiv(high - low, WAYS)
        tried = tl.minimum(low + step * (tl.arange(0, WAYS) + 1), high)
        cutoffs = tried.to(tl.float32, bitcast=True)[:, None]
        sums = tl.zeros([WAYS, BLOCK], tl.float32)
        for first in range(0, length, BLOCK):
            indices = first + tl.arange(0, BLOCK)[None, :]
            weights = _weights(logits, indices, length, peak, scale)
            sums += tl.where(weights >= cutoffs, tl.where(counts, 1.0, weights), 0)
        low = tl.max(tl.where(tl.sum(sums, 1) >= goal, tried, low))
        high = tl.minimum(low + step - 1, high)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _shortlist(
    logits: tl.tensor,
    listed_logits: tl.tensor,
    listed_tokens: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
    VOCAB: tl.constexpr,
    SHORTLIST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """List the tokens that reach the cutoff, in order. Return their number, even if too high."""
    listed = tl.zeros([], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        is_kept = _weights(logits, tokens, VOCAB, peak, scale) >= cutoff
        kept = tl.sum(is_kept.to(tl.int32))
        if (kept > 0) & (listed + kept <= SHORTLIST):
            places = listed + tl.cumsum(is_kept.to(tl.int32)) - 1
            tl.store(listed_logits + places, tl.load(logits + tokens, is_kept), is_kept)
            tl.store(listed_tokens + places, tokens, is_kept)
        listed += kept
    return listed


@triton.jit
def _draw(
    logits: tl.tensor,
    length: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
    draw: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the first index at which the kept weights add up to the draw's share, or -1."""
    left = _total(logits, length, peak, scale, cutoff, BLOCK) * draw
    # If rounding leaves the sum just short of the draw, the last block with any weight is taken.
    # `left_in_found` must not start as `left` itself. The compiler would then take the assignment
    # in the loop for one that changes nothing, and drop it.
    found, left_in_found = tl.zeros([], tl.int32), tl.zeros([], tl.float32)
    for first in range(0, length, BLOCK):
        weights = _weights(logits, first + tl.arange(0, BLOCK), length, peak, scale)
        mass = tl.sum(tl.where(weights >= cutoff, weights, 0))
        if (mass > 0) & (left > 0):
            found, left_in_found = first, left
        left -= mass
    indices = found + tl.arange(0, BLOCK)
    weights = _weights(logits, indices, length, peak, scale)
    kept = tl.where(weights >= cutoff, weights, 0)
    is_reached = tl.cumsum(kept) >= left_in_found
    last = tl.max(tl.where(kept > 0, indices, -1))
    return tl.min(tl.where((kept > 0) & is_reached, indices, last))
