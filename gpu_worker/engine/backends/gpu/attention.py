"""Paged attention: one kernel for prefill, chunked prefill and decode.

A program takes a tile, which is some of one sequence's tokens times all the query heads of one KV
head, and walks that sequence's pages with a running softmax. So a group's heads share each load.
Decode is a tile of one token. When those are too few to fill the GPU, or one is very long, each
sequence's pages are split among several programs, whose results are then merged.
"""

import math
from itertools import accumulate, pairwise

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.gpu.paged_cache import Rows
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.hardware.transfer import upload

SMALLEST_SIDE = 16  # of a product on the tensor cores
PREFILL_LANES = 64
MOST_SPLITS = 32
PAGES_PER_PROGRAM = 64  # or one long sequence would keep a whole batch waiting
PROGRAMS_PER_MULTIPROCESSOR = 3
# Loading a page's number takes a stage of its own, so decode, which waits on memory, needs 5 to
# have two pages on their way.
PREFILL_STAGES, DECODE_STAGES = 3, 5


class TiledAttention:
    """One step's launches, planned once for all its layers."""

    def __init__(self, spec: ModelSpec, multiprocessors: int, batch: StepInput, rows: Rows) -> None:
        self._batch = batch
        self._rows = rows
        self._decodes = decodes = batch.num_decodes
        group = spec.num_heads // spec.num_kv_heads
        self._decode_lanes = _side(group)
        self._prefill_lanes = max(PREFILL_LANES, _side(group))
        wanted = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        to_fill = triton.cdiv(wanted, max(decodes, 1) * spec.num_kv_heads)
        to_share = triton.cdiv(batch.page_tables.shape[1], PAGES_PER_PROGRAM)
        self._splits = min(max(to_fill, to_share), MOST_SPLITS)
        self._first_rows = None
        if prefills := batch.query_lengths[decodes:]:
            spans = pairwise(accumulate(prefills, initial=decodes))
            starts = [row for span in spans for row in range(*span, self._prefill_lanes // group)]
            # A sequence's last tiles see the most pages, so they start first.
            self._first_rows = upload(np.array(starts[::-1], np.int32), rows.owners.device)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        out = torch.empty_like(queries)
        _, heads, head_dim = queries.shape
        _, page_size, kv_heads, _ = keys.shape

        def launch(
            grid: tuple[int, int],
            lanes: int,
            first_rows: Tensor | None,
            results: Tensor,
            log_sums: Tensor | None = None,
        ) -> None:
            batch, rows, (tiles, splits) = self._batch, self._rows, grid
            stages = DECODE_STAGES if first_rows is None else PREFILL_STAGES
            _attend[(tiles, kv_heads, splits)](
                *(queries, keys, values, results, log_sums),
                *(first_rows, rows.owners, rows.positions, batch.query_starts),
                *(batch.page_tables, batch.page_tables.stride(0)),
                *(math.log2(math.e) / math.sqrt(head_dim), heads, kv_heads, head_dim, page_size),
                *(lanes, _side(head_dim), window),
                # Wider pages than this would not fit shared memory more than once.
                num_stages=stages if head_dim * keys.itemsize <= 256 else 1,
            )

        decodes, splits = self._decodes, self._splits
        if self._first_rows is not None:
            launch((len(self._first_rows), 1), self._prefill_lanes, self._first_rows, out)
        if decodes and splits == 1:
            launch((decodes, 1), self._decode_lanes, None, out)
        elif decodes:
            parts = queries.new_empty(decodes, heads, splits, head_dim, dtype=torch.float32)
            log_sums = parts.new_empty(decodes, heads, splits)
            launch((decodes, splits), self._decode_lanes, None, parts, log_sums)
            _merge[(decodes * heads,)](
                parts, log_sums, out, splits, MOST_SPLITS, head_dim, _side(head_dim)
            )
        return out


def _side(length: int) -> int:
    return max(SMALLEST_SIDE, 1 << (length - 1).bit_length())


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    results: tl.tensor,  # [row, head, split, dim]
    log_sums: tl.tensor,  # [row, head, split], or None with one split
    first_rows: tl.tensor,  # of each tile, or None if tile n is row n
    owners: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    page_tables: tl.tensor,
    table_width: tl.tensor,
    SCALE: tl.constexpr,  # includes log2(e), since the GPU's exponential is of base 2
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first_row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if first_rows is not None:
        first_row = tl.load(first_rows + first_row)
    sequence, first_position = tl.load(owners + first_row), tl.load(positions + first_row)
    num_tokens = tl.minimum(tl.load(query_starts + sequence + 1) - first_row, LANES // GROUP)
    num_keys = first_position + num_tokens

    lanes, dims, offsets = tl.arange(0, LANES), tl.arange(0, DIM_BLOCK), tl.arange(0, PAGE_SIZE)
    tokens = lanes // GROUP
    heads = (first_row + tokens).to(tl.int64) * HEADS + kv_head * GROUP + lanes % GROUP
    in_head = dims[None, :] < HEAD_DIM
    live = (tokens < num_tokens)[:, None] & in_head
    q = tl.load(queries + heads[:, None] * HEAD_DIM + dims[None, :], live, other=0)

    highest = tl.full([LANES], -1e30, tl.float32)  # finite, since a window may hide a whole page
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, DIM_BLOCK], tl.float32)
    table = page_tables + sequence * table_width
    in_page = (offsets[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
    num_pages = tl.cdiv(num_keys, PAGE_SIZE)
    first_page = tl.maximum(first_position + 1 - WINDOW, 0) // PAGE_SIZE if WINDOW else 0
    share = tl.cdiv(num_pages - first_page, tl.num_programs(2))
    start = first_page + split * share
    for index in range(start, tl.minimum(start + share, num_pages)):
        page = tl.load(table + index).to(tl.int64) * (PAGE_SIZE * KV_HEADS * HEAD_DIM)
        seen = index * PAGE_SIZE + offsets
        written = (seen < num_keys)[:, None] & in_head
        k = tl.load(keys + page + in_page, written, other=0)
        v = tl.load(values + page + in_page, written, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        visible = seen[None, :] <= first_position + tokens[:, None]
        if WINDOW:
            visible &= seen[None, :] > first_position + tokens[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        fading = tl.exp2(highest - new_highest)
        total = total * fading + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
        highest = new_highest

    total = tl.maximum(total, 1.0)  # it is less only in a split that got no pages
    places = heads * tl.num_programs(2) + split
    tl.store(results + places[:, None] * HEAD_DIM + dims[None, :], mixed / total[:, None], live)
    if log_sums is not None:
        tl.store(log_sums + places, highest + tl.log2(total), tokens < num_tokens)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    SPLITS_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """One head's result: the mean of its splits', each weighted by its sum of exponentials."""
    head, splits, dims = tl.program_id(0), tl.arange(0, SPLITS_BLOCK), tl.arange(0, DIM_BLOCK)
    places = head * num_splits + splits
    logs = tl.load(log_sums + places, splits < num_splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (splits < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    results = tl.load(parts + places[:, None] * HEAD_DIM + dims[None, :], inside, other=0)
    mean = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, mean, dims < HEAD_DIM)
