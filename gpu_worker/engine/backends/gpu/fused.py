"""Fused kernels for the work between a layer's matmuls.

Each kernel makes one pass over memory, and does its arithmetic in float32.
"""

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
    _normalize_group[(len(x), groups)](
        x, weight, epsilon, x.shape[1], size, triton.next_power_of_2(size)
    )
    return x


@triton.jit
def _normalize_group(
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    inside = tl.arange(0, BLOCK) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    pointers = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    group = tl.load(pointers, inside, other=0).to(tl.float32)
    group *= tl.rsqrt(tl.sum(group * group) / SIZE + epsilon)
    tl.store(pointers, group * tl.load(weight + columns, inside), inside)


def apply_gates(gate_up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up`, where each row holds the gate half and then the up half."""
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
    # This is the tanh approximation of GELU, using (1 + tanh(y)) / 2 == sigmoid(2 * y).
    sigmoid_input = 1.59576912 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(sigmoid_input) * up, inside)


def rotate_and_cache(
    qkv: Tensor, rotary: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Apply rotary embeddings, and write each row's key and value to its slot in the cache.

    Return the rotated queries, shaped [rows, heads, head_dim].
    """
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
    _copy_heads(q, queries + row * HEADS * HEAD_DIM, pairs, cos, sin, HEADS, HEADS_BLOCK, HEAD_DIM)
    _copy_heads(k, keys + slot, pairs, cos, sin, KV_HEADS, KV_HEADS_BLOCK, HEAD_DIM)
    _copy_heads(v, values + slot, pairs, None, None, KV_HEADS, KV_HEADS_BLOCK, HEAD_DIM)


@triton.jit
def _copy_heads(
    source: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Copy heads from `source` to `target`, applying rotary embeddings if `cos` is given."""
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    inside = (heads < HEADS) & (pairs < HEAD_DIM // 2)
    offsets = heads * HEAD_DIM + pairs
    low = tl.load(source + offsets, inside).to(tl.float32)
    high = tl.load(source + offsets + HEAD_DIM // 2, inside).to(tl.float32)
    if cos is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + offsets, low, inside)
    tl.store(target + offsets + HEAD_DIM // 2, high, inside)
