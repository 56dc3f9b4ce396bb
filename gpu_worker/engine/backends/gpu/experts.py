"""A mixture of experts in a fixed number of launches, none of which the host has to wait for.

A slot is one of the choices of one token. The slots are sorted by their expert on the device, and
the matmul kernel reads from that order which rows and weights each of its tiles has.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.base import Projection
from gpu_worker.engine.backends.gpu.fused import add_parts, apply_gates
from gpu_worker.engine.backends.gpu.matmul import ExpertRows, MatrixStack
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ExpertsSpec

BLOCK = 1024


@dataclass(frozen=True)
class FusedExperts:
    spec: ExpertsSpec
    activation: Activation
    router: Projection
    gate_ups: MatrixStack
    downs: MatrixStack

    def __call__(self, x: Tensor) -> Tensor:
        rows, count, per_token = len(x), self.spec.count, self.spec.per_token
        if not rows:
            return x
        chosen = x.new_empty(rows * per_token, dtype=torch.int32)
        shares = torch.empty_like(chosen, dtype=torch.float32)
        _route[(rows,)](
            self.router(x),
            chosen,
            shares,
            count,
            per_token,
            *map(triton.next_power_of_2, (count, per_token)),
            self.spec.normalizes_router_weights,
            num_warps=1,
        )
        by_expert = sort_by_expert(chosen, count)
        inner = apply_gates(self.gate_ups(x, by_expert), self.activation)
        return add_parts(self.downs(inner, by_expert), shares, per_token, x.dtype)


def sort_by_expert(chosen: Tensor, count: int) -> ExpertRows:
    by_expert = ExpertRows(torch.empty_like(chosen), chosen.new_empty(count + 1))
    _sort_slots[(count,)](chosen, *by_expert, len(chosen), BLOCK)
    return by_expert


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    PER_TOKEN_BLOCK: tl.constexpr,
    NORMALIZES: tl.constexpr,
) -> None:
    """Choose a token's likeliest experts, and the share of the result that each one has."""
    row, experts = tl.program_id(0), tl.arange(0, EXPERTS_BLOCK)
    scores = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, other=float("-inf"))
    weights = tl.exp(scores.to(tl.float32) - tl.max(scores).to(tl.float32))
    total = tl.sum(weights)
    # A token whose scores are NaN must still choose real experts.
    weights = tl.where(experts < EXPERTS, tl.where(weights >= 0, weights, 0), -1)
    ranks = tl.arange(0, PER_TOKEN_BLOCK)
    kept = tl.zeros([PER_TOKEN_BLOCK], tl.float32)
    for rank in tl.static_range(PER_TOKEN):
        weight, expert = tl.max(weights, 0, return_indices=True)
        tl.store(chosen + row * PER_TOKEN + rank, expert)
        kept = tl.where(ranks == rank, weight, kept)
        weights = tl.where(experts == expert, -1, weights)
    if NORMALIZES:
        total = tl.sum(kept)
    tl.store(shares + row * PER_TOKEN + ranks, kept / total, ranks < PER_TOKEN)


@triton.jit(do_not_specialize=["num_slots"])
def _sort_slots(
    chosen: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    num_slots: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """List one expert's slots, after those of all earlier experts."""
    expert, earlier = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_slots, BLOCK):
        block = first + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + block, block < num_slots, other=expert) < expert).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(starts + expert, end)
    for first in range(0, num_slots, BLOCK):
        block = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + block, block < num_slots, other=-1) == expert
        tl.store(slots + end + tl.cumsum(is_own.to(tl.int32)) - 1, block, is_own)
        end += tl.sum(is_own.to(tl.int32))
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, end)
