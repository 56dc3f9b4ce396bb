"""The gated delta rule in Triton. A program keeps some columns of one head's state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 16


def apply_delta_rule(
    mixed: Tensor, decays: Tensor, rates: Tensor, states: Tensor, starts: Tensor, slots: Tensor
) -> Tensor:
    """Take each sequence's state through its rows of `mixed`: queries, keys and then values."""
    _, heads, key_dim, value_dim = states.shape
    key_heads = (mixed.shape[1] - heads * value_dim) // (2 * key_dim)
    out = torch.empty(len(mixed), heads * value_dim, dtype=mixed.dtype, device=mixed.device)
    _advance[(len(slots), heads, triton.cdiv(value_dim, COLUMNS))](
        mixed,
        decays,
        rates,
        states,
        starts,
        slots,
        out,
        key_dim**-0.5,
        key_heads,
        heads,
        key_dim,
        value_dim,
        triton.next_power_of_2(key_dim),
        COLUMNS,
        num_warps=1 if key_dim <= 64 else 2,
    )
    return out


@triton.jit
def _advance(
    mixed: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    sequence, head = tl.program_id(0), tl.program_id(1)
    dims, columns = tl.arange(0, KEY_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    first = (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * KEY_DIM
    own = states + (first + dims)[:, None] * VALUE_DIM + columns[None, :]
    state = tl.load(own, inside, other=0)
    key_dims, value_dims = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * VALUE_DIM + columns
    for row in range(tl.load(starts + sequence), tl.load(starts + sequence + 1)):
        inputs = mixed + row * (2 * KEYS + HEADS * VALUE_DIM)
        query = _unit(tl.load(inputs + key_dims, dims < KEY_DIM, other=0)) * SCALE
        key = _unit(tl.load(inputs + KEYS + key_dims, dims < KEY_DIM, other=0))
        value = tl.load(inputs + 2 * KEYS + value_dims, columns < VALUE_DIM, other=0)
        state *= tl.load(decays + row * HEADS + head)
        error = value.to(tl.float32) - tl.sum(state * key[:, None], 0)
        state += key[:, None] * (error * tl.load(rates + row * HEADS + head))[None, :]
        result = tl.sum(state * query[:, None], 0)
        tl.store(out + row * HEADS * VALUE_DIM + value_dims, result, columns < VALUE_DIM)
    tl.store(own, state, inside)


@triton.jit
def _unit(head: tl.tensor) -> tl.tensor:
    values = head.to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) + 1e-6)
