"""The work between a layer's products, one pass over memory each. Arithmetic is in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.config.families import Activation

GATE_BLOCK = 1024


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
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + places, inside, other=0).to(tl.float32)
    if update is not None:
        x += tl.load(update + places, inside, other=0).to(tl.float32)
        tl.store(residual + places, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out + places, x * tl.load(weight + columns, inside).to(tl.float32), inside)


def normalize_parts(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """In place."""
    parts, size = weight.shape
    _normalize_part[(len(x), parts)](
        x, weight, epsilon, x.shape[1], size, triton.next_power_of_2(size)
    )
    return x


@triton.jit
def _normalize_part(
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    inside = tl.arange(0, BLOCK) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    part = tl.load(places, inside, other=0).to(tl.float32)
    part *= tl.rsqrt(tl.sum(part * part) / SIZE + epsilon)
    tl.store(places, part * tl.load(weight + columns, inside), inside)


def apply_gates(gate_up: Tensor, activation: Activation) -> Tensor:
    """Each row holds its gates, and then its ups."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = rows, triton.cdiv(width, GATE_BLOCK)
    _apply_gates[grid](gate_up, out, width, GATE_BLOCK, activation == "gelu")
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
    # GELU is in its tanh form, and (1 + tanh y) / 2 is sigmoid(2y).
    opening = 1.59576912 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(opening) * up, inside)


def rotate_and_cache(
    qkv: Tensor, rotary: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Write each row's key and value to its slot. Returns the queries, [rows, heads, head_dim]."""
    *_, kv_heads, head_dim = keys.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, head_dim)
    _rotate_and_cache[(len(qkv),)](
        *(qkv, rotary, positions, slots, queries, keys, values),
        *(heads, kv_heads, head_dim),
        *map(triton.next_power_of_2, (heads, kv_heads, head_dim // 2)),
    )
    return queries


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    angles = rotary + tl.load(positions + row) * HEAD_DIM + pairs
    cos = tl.load(angles, pairs < HEAD_DIM // 2)
    sin = tl.load(angles + HEAD_DIM // 2, pairs < HEAD_DIM // 2)
    q = qkv + row * (HEADS + 2 * KV_HEADS) * HEAD_DIM
    k = q + HEADS * HEAD_DIM
    v = k + KV_HEADS * HEAD_DIM
    slot = tl.load(slots + row).to(tl.int64) * KV_HEADS * HEAD_DIM
    _move_heads(q, queries + row * HEADS * HEAD_DIM, pairs, cos, sin, HEADS, HEADS_BLOCK, HEAD_DIM)
    _move_heads(k, keys + slot, pairs, cos, sin, KV_HEADS, KV_HEADS_BLOCK, HEAD_DIM)
    _move_heads(v, values + slot, pairs, None, None, KV_HEADS, KV_HEADS_BLOCK, HEAD_DIM)


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Rotates them on the way, if given angles."""
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    inside = (heads < HEADS) & (pairs < HEAD_DIM // 2)
    places = heads * HEAD_DIM + pairs
    low = tl.load(source + places, inside).to(tl.float32)
    high = tl.load(source + places + HEAD_DIM // 2, inside).to(tl.float32)
    if cos is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + places, low, inside)
    tl.store(target + places + HEAD_DIM // 2, high, inside)
