"""Paged attention in Triton, with one kernel for prefill, chunked prefill and decode.

Each Triton program handles a tile: some tokens of one sequence, times all the query heads that
share one KV head. Each (token, head) pair is a lane of the tile. The program walks the sequence's
pages with an online softmax, so those heads share each load of keys and values.

A decode is a tile of one token. If the decodes are too few to fill the GPU, or a sequence is very
long, each decode's pages are split among several programs and their results are merged.
"""

import math
from itertools import accumulate, pairwise

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.gpu.paged_cache import RowMapping
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.hardware.transfer import upload

# Tensor cores need each side of a matmul to be at least this long.
MIN_MATMUL_SIDE = 16
PREFILL_LANES = 64
MAX_SPLITS = 32
# If a sequence has more KV pages than this, the step's decodes are each split among Triton programs
# (at most MAX_SPLITS), so that one long sequence does not hold up the whole step.
PAGES_PER_PROGRAM = 64
PROGRAMS_PER_MULTIPROCESSOR = 3
# These are the depths of Triton's software pipeline. The page table lookup takes a stage of its
# own, so decode, which is bound by memory, needs 5 stages to load two KV pages at once.
PREFILL_STAGES, DECODE_STAGES = 3, 5


class TiledAttention:
    """The attention kernel's launches for one step, planned once and reused by every layer."""

    def __init__(
        self, spec: ModelSpec, multiprocessors: int, step_input: StepInput, rows: RowMapping
    ) -> None:
        self._step_input = step_input
        self._rows = rows
        self._decodes = decodes = step_input.num_decodes
        group = spec.num_heads // spec.num_kv_heads
        self._decode_lanes = _padded_side(group)
        self._prefill_lanes = max(PREFILL_LANES, _padded_side(group))
        wanted = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        splits_to_fill_gpu = triton.cdiv(wanted, max(decodes, 1) * spec.num_kv_heads)
        splits_for_length = triton.cdiv(step_input.page_tables.shape[1], PAGES_PER_PROGRAM)
        self._splits = min(max(splits_to_fill_gpu, splits_for_length), MAX_SPLITS)
        self._first_rows = None
        if prefills := step_input.query_lengths[decodes:]:
            spans = pairwise(accumulate(prefills, initial=decodes))
            starts = [row for span in spans for row in range(*span, self._prefill_lanes // group)]
            # Each start begins a tile: the tokens that one Triton program handles. The order is
            # reversed so that a sequence's last tiles, which read the most pages, start first.
            self._first_rows = upload(np.array(starts[::-1], np.int32), rows.sequence_ids.device)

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
            step_input, rows, (tiles, splits) = self._step_input, self._rows, grid
            stages = DECODE_STAGES if first_rows is None else PREFILL_STAGES
            _attend[(tiles, kv_heads, splits)](
                *(queries, keys, values, results, log_sums),
                *(first_rows, rows.sequence_ids, rows.positions, step_input.query_starts),
                *(step_input.page_tables, step_input.page_tables.stride(0)),
                *(math.log2(math.e) / math.sqrt(head_dim), heads, kv_heads, head_dim, page_size),
                *(lanes, _padded_side(head_dim), window),
                # If one head's key vector is over 256 bytes, loads are not pipelined, because
                # several pages of keys and values may not fit in the GPU's shared memory.
                num_stages=stages if head_dim * keys.itemsize <= 256 else 1,
            )

        decodes, splits = self._decodes, self._splits
        if self._first_rows is not None:
            launch((len(self._first_rows), 1), self._prefill_lanes, self._first_rows, out)
        if decodes and splits == 1:
            launch((decodes, 1), self._decode_lanes, None, out)
        elif decodes:
            partials = queries.new_empty(decodes, heads, splits, head_dim, dtype=torch.float32)
            log_sums = partials.new_empty(decodes, heads, splits)
            launch((decodes, splits), self._decode_lanes, None, partials, log_sums)
            _merge[(decodes * heads,)](
                partials, log_sums, out, splits, MAX_SPLITS, head_dim, _padded_side(head_dim)
            )
        return out


def _padded_side(length: int) -> int:
    return max(MIN_MATMUL_SIDE, 1 << (length - 1).bit_length())


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    results: tl.tensor,  # The shape is [row, head, split, dim].
    log_sums: tl.tensor,  # The shape is [row, head, split]. With one split, pass None.
    first_rows: tl.tensor,  # This is each tile's first row, or None if tile n is row n.
    sequence_ids: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    page_tables: tl.tensor,
    table_width: tl.tensor,
    SCALE: tl.constexpr,  # The scale includes log2(e), since the kernel uses exp2.
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Compute attention for one tile: some tokens of a sequence, and the query heads of a KV head.

    The sequence's pages may be divided into several splits, each handled by a program of its own.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first_row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if first_rows is not None:
        first_row = tl.load(first_rows + first_row)
    sequence, first_position = tl.load(sequence_ids + first_row), tl.load(positions + first_row)
    num_tokens = tl.minimum(tl.load(query_starts + sequence + 1) - first_row, LANES // GROUP)
    num_keys = first_position + num_tokens

    lanes, dims, offsets = tl.arange(0, LANES), tl.arange(0, DIM_BLOCK), tl.arange(0, PAGE_SIZE)
    tokens = lanes // GROUP
    heads = (first_row + tokens).to(tl.int64) * HEADS + kv_head * GROUP + lanes % GROUP
    in_head = dims[None, :] < HEAD_DIM
    live = (tokens < num_tokens)[:, None] & in_head
    q = tl.load(queries + heads[:, None] * HEAD_DIM + dims[None, :], live, other=0)

    # The initial maximum is finite to avoid NaNs when a sliding window masks a whole page.
    running_max = tl.full([LANES], -1e30, tl.float32)
    running_sum = tl.zeros([LANES], tl.float32)
    acc = tl.zeros([LANES, DIM_BLOCK], tl.float32)
    table = page_tables + sequence * table_width
    in_page = (offsets[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
    num_pages = tl.cdiv(num_keys, PAGE_SIZE)
    first_page = tl.maximum(first_position + 1 - WINDOW, 0) // PAGE_SIZE if WINDOW else 0
    pages_per_split = tl.cdiv(num_pages - first_page, tl.num_programs(2))
    start = first_page + split * pages_per_split
    for index in range(start, tl.minimum(start + pages_per_split, num_pages)):
        page = tl.load(table + index).to(tl.int64) * (PAGE_SIZE * KV_HEADS * HEAD_DIM)
        key_positions = index * PAGE_SIZE + offsets
        written = (key_positions < num_keys)[:, None] & in_head
        k = tl.load(keys + page + in_page, written, other=0)
        v = tl.load(values + page + in_page, written, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        visible = key_positions[None, :] <= first_position + tokens[:, None]
        if WINDOW:
            visible &= key_positions[None, :] > first_position + tokens[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        running_max = new_max

    # A split that got no pages has a sum of 0, so raise it to 1 to avoid dividing by zero. Any
    # other result that is stored has a sum of at least 1 already.
    running_sum = tl.maximum(running_sum, 1.0)
    out_offsets = heads * tl.num_programs(2) + split
    tl.store(
        results + out_offsets[:, None] * HEAD_DIM + dims[None, :], acc / running_sum[:, None], live
    )
    if log_sums is not None:
        tl.store(log_sums + out_offsets, running_max + tl.log2(running_sum), tokens < num_tokens)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    SPLITS_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Merge one head's attention results from the splits (ranges of pages) of its sequence.

    Each split is weighted by its softmax denominator, whose log2 is in `log_sums`.
    """
    head, splits, dims = tl.program_id(0), tl.arange(0, SPLITS_BLOCK), tl.arange(0, DIM_BLOCK)
    out_offsets = head * num_splits + splits
    logs = tl.load(log_sums + out_offsets, splits < num_splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (splits < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    results = tl.load(partials + out_offsets[:, None] * HEAD_DIM + dims[None, :], inside, other=0)
    mean = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, mean, dims < HEAD_DIM)
