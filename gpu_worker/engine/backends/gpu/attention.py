"""Paged attention in Triton, with one kernel for prefill, decode and shared prefixes.

The kernel works through the tasks that `attention_plan` lists. Each (member, query head) pair of a
task and a KV head is a lane. A program walks the task's keys with an online softmax, so all lanes
share each load of keys and values. Tasks are read from memory, so no launch depends on the step.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.base import GraphShape
from gpu_worker.engine.backends.gpu.attention_plan import (
    MEMBER_FIELDS,
    MERGE_FIELDS,
    TASK_FIELDS,
    Ints,
    TaskPlanner,
)
from gpu_worker.engine.backends.gpu.paged_cache import AttentionKernel, LayerPages, PagedCache
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import Heads
from gpu_worker.engine.hardware.devices import Card

# Tensor cores need each side of a matmul to be at least this long.
MIN_MATMUL_SIDE = 16
# Decodes are cut into pieces until there are this many programs for each multiprocessor. A launch
# has at most twice as many, which then take several tasks each.
PROGRAMS_PER_MULTIPROCESSOR = 4
MERGED_AT_ONCE = 16
# A step whose page tables have more entries than this runs long enough to need no graph.
MAX_GRAPH_TABLE_ENTRIES = 2**22
# A kernel can read a global only if it is a constexpr.
TASK_SIZE, MEMBER_SIZE, MERGE_SIZE = map(tl.constexpr, (TASK_FIELDS, MEMBER_FIELDS, MERGE_FIELDS))
LOG2_E = tl.constexpr(math.log2(math.e))


class AttentionTile(NamedTuple):
    lanes: int
    keys: int
    warps: int
    # This is the depth of the software pipeline. The page table lookup takes stages of its own.
    stages: int


def _tiles_for(
    head_bytes: int, group: int, is_int8: bool, card: Card
) -> tuple[AttentionTile, AttentionTile]:
    """Return the wide and the narrow tile. They spill no register, and fit the shared memory."""
    few = _padded_side(group)
    if head_bytes > 512:
        return AttentionTile(few, 16, 8, 1), AttentionTile(few, 16, 8, 1)
    keys = 64 if head_bytes <= 256 else 32
    # Hopper's matmuls read their operands from shared memory, which leaves room for more lanes.
    lanes = max(few, 2 * keys if card.is_hopper or head_bytes <= 128 else keys)
    if not is_int8:
        return AttentionTile(lanes, keys, 8, 5), AttentionTile(few, keys, 4, 5)
    # Widening a block of keys and values takes registers, and each warp repeats that work.
    warps = 1 if few * head_bytes <= 4096 else 4
    return AttentionTile(lanes, 32, 8, 5), AttentionTile(few, 32, warps, 5)


class TiledCache(PagedCache):
    captures_prefills = True

    def __init__(
        self,
        pages: Tensor,
        spec: Heads,
        layout: CacheLayout,
        dtype: torch.dtype,
        card: Card,
    ) -> None:
        super().__init__(pages, spec, layout)
        group = spec.num_heads // spec.num_kv_heads
        head_bytes = _padded_side(spec.head_dim) * dtype.itemsize
        self._wide, self._narrow = _tiles_for(head_bytes, group, pages.dtype == torch.int8, card)
        enough = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors, spec.num_kv_heads)
        self._planner = TaskPlanner(self.page_size, self._wide.lanes // group, enough)
        self._windows = set(layout.windows)

    def table_widths(self, most: int) -> list[int]:
        return [most]

    def suits_graph(self, step: StepInput) -> bool:
        return step.page_tables.size <= MAX_GRAPH_TABLE_ENTRIES

    def _kernel_sizes(self, shape: GraphShape) -> dict[str, int]:
        each = self._planner.sizes(shape).items()
        sizes = {f"{name} {window}": size for window in self._windows for name, size in each}
        entries = self.num_groups * shape.sequences * shape.width
        return sizes | {"page_tables": min(entries, MAX_GRAPH_TABLE_ENTRIES)}

    def _plan_kernel(self, step: StepInput, shape: GraphShape | None) -> dict[str, Ints]:
        return self._plan_tasks(step, len(step.context_lengths))

    def _plan_tasks(self, step: StepInput, num_sequences: int) -> dict[str, Ints]:
        return {
            f"{name} {window}": array
            for window in self._windows
            for name, array in self._planner.plan(step, window, num_sequences).items()
        }

    def _kernel(
        self, arrays: Mapping[str, Tensor], step: StepInput | GraphShape
    ) -> AttentionKernel:
        decodes = step.sequences if isinstance(step, GraphShape) else step.num_decodes
        heads, kv_heads, head_dim = self.spec.num_heads, self.spec.num_kv_heads, self.spec.head_dim
        count, like = max(self._planner.max_partials(decodes), 1), arrays["positions"]
        partials = like.new_empty(count, heads, head_dim, dtype=torch.float32)
        log_sums = partials.new_empty(count, heads)
        most_programs = 2 * self._planner.enough_tasks

        def attend(queries: Tensor, qkv: Tensor, pages: LayerPages) -> Tensor:
            # The results replace the queries. That is safe, because a row's only task writes its
            # result, and a row that has several tasks is written by the merge.
            softcap, sinks, looks_ahead = pages.scoring
            last_visible = arrays.get("last_visible") if looks_ahead else None
            for name, tile in (("wide", self._wide), ("narrow", self._narrow)):
                tasks = arrays[f"{name} {pages.window}"]
                if programs := min(len(tasks) // TASK_FIELDS, most_programs):
                    _attend[(kv_heads, programs)](
                        queries,
                        pages.keys,
                        pages.values,
                        pages.key_scales,
                        pages.value_scales,
                        partials,
                        log_sums,
                        tasks,
                        arrays[f"members {pages.window}"],
                        arrays["positions"],
                        arrays["sizes"],
                        arrays["page_tables"],
                        pages.group,
                        last_visible,
                        sinks,
                        softcap * math.log2(math.e),
                        math.log2(math.e) / math.sqrt(head_dim),
                        heads,
                        kv_heads,
                        head_dim,
                        self.page_size,
                        pages.window,
                        _padded_side(head_dim),
                        tile.lanes,
                        tile.keys,
                        num_warps=tile.warps,
                        num_stages=tile.stages,
                    )
            merges = arrays[f"merges {pages.window}"]
            if programs := min(len(merges) // MERGE_FIELDS, most_programs):
                _merge[(heads, programs)](
                    partials,
                    log_sums,
                    merges,
                    queries,
                    heads,
                    head_dim,
                    _padded_side(head_dim),
                    MERGED_AT_ONCE,
                )
            return queries

        return attend


def _padded_side(length: int) -> int:
    return max(MIN_MATMUL_SIDE, 1 << (length - 1).bit_length())


@triton.jit(do_not_specialize=["group"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,  # The scales are given if the cache holds int8.
    value_scales: tl.tensor,
    partials: tl.tensor,  # The shape is [partial result, head, dim].
    log_sums: tl.tensor,  # This is log2 of each partial result's softmax denominator.
    tasks: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,
    page_tables: tl.tensor,
    group: tl.tensor,
    last_visible: tl.tensor,  # If this is not given, a row sees no key after its own.
    sinks: tl.tensor,
    SOFTCAP: tl.constexpr,  # The cap and the scale include log2(e), since the kernel uses exp2.
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = HEADS // KV_HEADS
    kv_head, lanes, dims = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, DIM_BLOCK)[None, :]
    heads = kv_head * SHARING + lanes % SHARING
    for index in range(tl.program_id(1), tl.load(tasks), tl.num_programs(1)):
        task = tasks + 1 + index * TASK_SIZE
        num_members, first_key, end_key = tl.load(task + 1), tl.load(task + 3), tl.load(task + 4)
        table = page_tables + group * tl.load(sizes + 1) + tl.load(task + 2)
        # Lanes past the last member repeat it, so that only the stores need a mask for them.
        first_member = members + MEMBER_SIZE * tl.load(task)
        member = first_member + MEMBER_SIZE * tl.minimum(lanes // SHARING, num_members - 1)
        rows = tl.load(member)
        position = tl.load(positions + rows)[:, None]
        last_key = position if last_visible is None else tl.load(last_visible + rows)[:, None]
        own = (rows * HEADS + heads)[:, None] * HEAD_DIM
        q = tl.load(queries + own + dims, dims < HEAD_DIM, other=0)

        # The initial maximum is finite to avoid NaNs when a lane sees none of a block's keys.
        running_max = tl.full([LANES], -1e30, tl.float32)
        running_sum = tl.zeros([LANES], tl.float32)
        if sinks is not None:
            # Of a row's tasks, the one that has the row's own key also counts its sink.
            own_key = tl.load(positions + rows)
            has_sink = (first_key <= own_key) & (own_key < end_key)
            running_max = tl.where(has_sink, tl.load(sinks + heads) * LOG2_E, running_max)
            running_sum = has_sink.to(tl.float32)
        acc = tl.zeros([LANES, DIM_BLOCK], tl.float32)
        for start in range(first_key, end_key, KEYS):
            key_positions = start + tl.arange(0, KEYS)
            # Keys past the end repeat the last, which is then masked.
            inside = tl.minimum(key_positions, end_key - 1)
            pages = tl.load(table + inside // PAGE_SIZE).to(tl.int64)
            slots = (pages * PAGE_SIZE + inside % PAGE_SIZE) * KV_HEADS + kv_head
            offsets = slots[:, None] * HEAD_DIM + dims
            k = tl.load(keys + offsets, dims < HEAD_DIM, other=0).to(q.dtype)
            v = tl.load(values + offsets, dims < HEAD_DIM, other=0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            if key_scales is not None:
                scores *= tl.load(key_scales + slots)[None, :]
            if SOFTCAP > 0:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
            visible = key_positions[None, :] <= tl.minimum(last_key, end_key - 1)
            if WINDOW:
                visible &= key_positions[None, :] > position - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(running_max - new_max)
            running_sum = running_sum * rescale + tl.sum(weights, 1)
            if value_scales is not None:
                # Scaling the weights instead would take the small ones below float16's range.
                v = (v * tl.load(value_scales + slots)[:, None]).to(q.dtype)
            acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
            running_max = new_max

        results, is_live = acc / running_sum[:, None], lanes // SHARING < num_members
        is_stored = is_live[:, None] & (dims < HEAD_DIM)
        # Either all of a task's members have partial results, or none has.
        if tl.load(first_member + 1) < 0:
            tl.store(queries + own + dims, results, is_stored)
        else:
            places = (tl.load(member + 1) + tl.load(task + 5)) * HEADS + heads
            tl.store(partials + places[:, None] * HEAD_DIM + dims, results, is_stored)
            tl.store(log_sums + places, running_max + tl.log2(running_sum), is_live)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge a head's partial results, each weighted by its softmax denominator."""
    head, dims = tl.program_id(0), tl.arange(0, DIM_BLOCK)
    for index in range(tl.program_id(1), tl.load(merges), tl.num_programs(1)):
        merge = merges + 1 + index * MERGE_SIZE
        row, first = tl.load(merge), tl.load(merge + 1)
        end = first + tl.load(merge + 2)
        peak, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
        acc = tl.zeros([DIM_BLOCK], tl.float32)
        for start in range(first, end, BLOCK):
            is_inside = start + tl.arange(0, BLOCK) < end
            places = (start + tl.arange(0, BLOCK)) * HEADS + head
            logs = tl.load(log_sums + places, is_inside, other=float("-inf"))
            is_loaded = is_inside[:, None] & (dims < HEAD_DIM)[None, :]
            parts = tl.load(
                partials + places[:, None] * HEAD_DIM + dims[None, :], is_loaded, other=0
            )
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, rescale = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            acc = acc * rescale + tl.sum(parts * weights[:, None], 0)
            peak, total = new_peak, total * rescale + tl.sum(weights)
        tl.store(out + (row * HEADS + head) * HEAD_DIM + dims, acc / total, dims < HEAD_DIM)
