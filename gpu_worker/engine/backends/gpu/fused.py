"""Fused kernels for the work between a layer's matmuls.

Each kernel makes one pass over memory, and does its arithmetic in float32.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.quantization import FP8, FP8_MAX
from gpu_worker.engine.config.families import Activation

BLOCK = 1024
NORM_BLOCK = 2048  # A program normalises as many of a row's groups as have this many features.


def add_and_normalize(
    weight: Tensor, epsilon: float, residual: Tensor, update: Tensor | None
) -> Tensor:
    rows, width = residual.shape
    out, block = torch.empty_like(residual), triton.next_power_of_2(width)
    _add_and_normalize[(rows,)](
        residual, update, weight, out, epsilon, width, block, num_warps=8 if block > 2048 else 4
    )
    return out


@triton.jit
def _add_and_normalize(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + offsets, inside, other=0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, inside, other=0).to(tl.float32)
        tl.store(residual + offsets, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out + offsets, x * tl.load(weight + columns, inside).to(tl.float32), inside)


def normalize_groups(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """RMS-normalise the leading groups of each row in place. `weight` is [groups, group size]."""
    groups, size = weight.shape
    block = triton.next_power_of_2(size)
    at_once = min(triton.next_power_of_2(groups), max(NORM_BLOCK // block, 1))
    _normalize_groups[(len(x), triton.cdiv(groups, at_once))](
        x, weight, epsilon, x.shape[1], groups, size, at_once, block
    )
    return x


@triton.jit
def _normalize_groups(
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    groups = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    features = tl.arange(0, BLOCK)[None, :]
    inside, columns = (groups < GROUPS) & (features < SIZE), groups * SIZE + features
    pointers = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(pointers, inside, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    tl.store(pointers, values * tl.load(weight + columns, inside), inside)


def apply_gates(gate_up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up`, where each row holds the gate half and then the up half."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = rows, triton.cdiv(width, BLOCK)
    _apply_gates[grid](gate_up, out, width, BLOCK, activation == "gelu")
    return out


@triton.jit
def _apply_gates(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + row * 2 * WIDTH + columns
    gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + WIDTH, inside).to(tl.float32)
    # This is the tanh approximation of GELU, using (1 + tanh(y)) / 2 == sigmoid(2 * y).
    sigmoid_input = 1.59576912 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(sigmoid_input) * up, inside)


def round_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the rows in int8 or FP8, and the scale of each."""
    rounded, scales = torch.empty_like(x, dtype=dtype), x.new_empty(len(x), dtype=torch.float32)
    limit, block = FP8_MAX if dtype == FP8 else 127.0, triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 1024, 4), 16)
    _round_row[(len(x),)](x, rounded, scales, limit, x.shape[1], block, num_warps=warps)
    return rounded, scales


@triton.jit
def _round_row(
    x: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / LIMIT
    tl.store(scales + row, scale)
    values /= scale
    if rounded.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    tl.store(rounded + row * WIDTH + columns, values.to(rounded.dtype.element_ty), columns < WIDTH)


def add_parts(parts: Tensor, shares: Tensor | None, count: int, dtype: torch.dtype) -> Tensor:
    """Add up each `count` adjacent rows, after multiplying each by its share if those are given."""
    rows, width = len(parts) // count, parts.shape[1]
    out = parts.new_empty(rows, width, dtype=dtype)
    _add_parts[(rows, triton.cdiv(width, BLOCK))](parts, shares, out, width, count, BLOCK)
    return out


@triton.jit
def _add_parts(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(COUNT):
        part = tl.load(parts + (row * COUNT + index) * WIDTH + columns, columns < WIDTH)
        total += part.to(tl.float32) * (
            1 if shares is None else tl.load(shares + row * COUNT + index)
        )
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)


def rotate_and_cache(
    qkv: Tensor,
    rotary: Tensor | None,
    step: Mapping[str, Tensor],
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    group: int,
) -> Tensor:
    """Apply rotary embeddings, and write each row's key and value to its slot in the cache.

    The keys in `qkv` are rotated in place. Return the rotated queries, as [rows, heads, head_dim].
    """
    _, page_size, kv_heads, head_dim = keys.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, head_dim)
    _rotate_and_cache[(len(qkv),)](
        qkv,
        rotary,
        queries,
        keys,
        values,
        key_scales,
        value_scales,
        step["sizes"],
        step["row_tables"],
        step["positions"],
        step["page_tables"],
        group,
        page_size,
        heads,
        kv_heads,
        head_dim,
        *map(triton.next_power_of_2, (heads, kv_heads, head_dim // 2)),
    )
    return queries


@triton.jit(do_not_specialize=["group"])
def _rotate_and_cache(
    qkv: tl.tensor,
    rotary: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    sizes: tl.tensor,  # These count the rows that are not padding, and a group's table entries.
    row_tables: tl.tensor,  # This holds the first entry of each row's page table.
    positions: tl.tensor,
    page_tables: tl.tensor,
    group: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    position = tl.load(positions + row)
    cos, sin = None, None
    if rotary is not None:
        angles = rotary + position * HEAD_DIM + pairs
        cos = tl.load(angles, pairs < HEAD_DIM // 2)
        sin = tl.load(angles + HEAD_DIM // 2, pairs < HEAD_DIM // 2)
    q = qkv + row * (HEADS + 2 * KV_HEADS) * HEAD_DIM
    k = q + HEADS * HEAD_DIM
    v = k + KV_HEADS * HEAD_DIM
    low, high = _load_heads(q, pairs, cos, sin, HEADS, HEADS_BLOCK, HEAD_DIM)
    _store_heads(queries, None, row * HEADS, low, high, pairs, HEADS, HEAD_DIM)
    if row < tl.load(sizes):
        table = page_tables + group * tl.load(sizes + 1) + tl.load(row_tables + row)
        page = tl.load(table + position // PAGE_SIZE).to(tl.int64)
        slot = (page * PAGE_SIZE + position % PAGE_SIZE) * KV_HEADS
        k_low, k_high = _load_heads(k, pairs, cos, sin, KV_HEADS, KV_HEADS_BLOCK, HEAD_DIM)
        v_low, v_high = _load_heads(v, pairs, None, None, KV_HEADS, KV_HEADS_BLOCK, HEAD_DIM)
        # Several threads may load the same key, and none must find it rotated already.
        tl.debug_barrier()
        _store_heads(k, None, 0, k_low, k_high, pairs, KV_HEADS, HEAD_DIM)
        _store_heads(keys, key_scales, slot, k_low, k_high, pairs, KV_HEADS, HEAD_DIM)
        _store_heads(values, value_scales, slot, v_low, v_high, pairs, KV_HEADS, HEAD_DIM)


@triton.jit
def _load_heads(
    source: tl.tensor,
    pairs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the two halves of some heads, with rotary embeddings applied if `cos` is given."""
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    inside, offsets = (heads < HEADS) & (pairs < HEAD_DIM // 2), heads * HEAD_DIM + pairs
    low = tl.load(source + offsets, inside, other=0).to(tl.float32)
    high = tl.load(source + offsets + HEAD_DIM // 2, inside, other=0).to(tl.float32)
    if cos is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    return tl.where(inside, low, 0), tl.where(inside, high, 0)


@triton.jit
def _store_heads(
    target: tl.tensor,
    scales: tl.tensor,
    first_head: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    pairs: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Store some heads. If `scales` is given, each is scaled to fit int8."""
    heads = tl.arange(0, low.shape[0])[:, None]
    if scales is not None:
        peaks = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True)
        scale = tl.maximum(peaks / 127, 1e-30)
        tl.store(scales + first_head + heads, scale, heads < HEADS)
        low, high = tl.floor(low / scale + 0.5), tl.floor(high / scale + 0.5)
    inside = (heads < HEADS) & (pairs < HEAD_DIM // 2)
    pointers = target + (first_head + heads) * HEAD_DIM + pairs
    tl.store(pointers, low, inside)
    tl.store(pointers + HEAD_DIM // 2, high, inside)
