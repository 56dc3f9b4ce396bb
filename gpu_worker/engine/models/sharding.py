"""Tensor parallelism: which part of a model each rank holds, and how their results are joined.

Each rank holds some attention heads and a slice of every MLP, each expert's included. The matmul
that ends such a block gives a partial sum, which the ranks add up. The vocabulary is divided too.
"""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.base import Matrix, Projection
from gpu_worker.engine.config.spec import ModelSpec

# An MLP is cut at multiples of the first of these that gives each rank something. The CPU kernels
# need 16, and a cut inside a quantisation group costs more scales.
MLP_MULTIPLES = (32, 16)


def can_divide(spec: ModelSpec, ranks: int) -> bool:
    """Return whether the model can run on this many ranks, which may share KV heads."""
    narrowest = min(size for name, size in spec.widths.items() if "intermediate" in name)
    return ranks == 1 or (
        spec.num_heads % ranks == 0
        and (spec.num_kv_heads % ranks == 0 or ranks % spec.num_kv_heads == 0)
        and narrowest >= ranks * MLP_MULTIPLES[-1]
    )


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model. With several ranks, torch's process group must be initialised."""

    rank: int = 0
    ranks: int = 1

    def local_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return the spec with this rank's numbers of heads, which size its KV cache."""
        kv_heads = max(spec.num_kv_heads // self.ranks, 1)
        return replace(spec, num_heads=spec.num_heads // self.ranks, num_kv_heads=kv_heads)

    def heads(self, count: int, head_dim: int) -> slice:
        first = self.rank * count // self.ranks
        return slice(first * head_dim, (first + max(count // self.ranks, 1)) * head_dim)

    def mlp(self, size: int) -> slice:
        multiple = next((n for n in MLP_MULTIPLES if size >= n * self.ranks), 1)
        blocks = -(-size // multiple)
        start, stop = (blocks * rank // self.ranks for rank in (self.rank, self.rank + 1))
        return slice(start * multiple, min(stop * multiple, size))

    def vocabulary(self, size: int) -> slice:
        length = -(-size // self.ranks)
        return slice(self.rank * length, min((self.rank + 1) * length, size))

    def summed(self, partial_sum: Projection) -> Projection:
        return partial_sum if self.ranks == 1 else lambda x: _add_up(partial_sum(x))

    def whole_vocabulary(self, own: Matrix, size: int) -> Matrix:
        return own if self.ranks == 1 else ShardedVocabulary(own, self, size)

    def broadcast(self, x: Tensor) -> None:
        """Overwrite a tensor with the first rank's."""
        if self.ranks > 1:
            dist.broadcast(x, 0)

    def minimum(self, value: int, device: torch.device) -> int:
        if self.ranks == 1:
            return value
        dist.all_reduce(values := torch.tensor([value], device=device), dist.ReduceOp.MIN)
        return int(values)


WHOLE_MODEL = Shard()


@dataclass(frozen=True)
class ShardedVocabulary:
    """An embedding or an output head, of which each rank holds the rows of some tokens."""

    own: Matrix
    shard: Shard
    size: int

    def __call__(self, x: Tensor) -> Tensor:
        """Return all logits on the first rank, which samples. The others get only their own."""
        ranks, logits = self.shard.ranks, self.own(x)
        logits = F.pad(logits, (0, -(-self.size // ranks) - logits.shape[1]))
        if self.shard.rank:
            dist.gather(logits)
            return logits
        dist.gather(logits, parts := [torch.empty_like(logits) for _ in range(ranks)])
        parts[-1] = parts[-1][:, : self.size - (ranks - 1) * logits.shape[1]]
        return torch.cat(parts, 1)

    def rows(self, indices: Tensor) -> Tensor:
        tokens = self.shard.vocabulary(self.size)
        own = indices.clamp(tokens.start, tokens.stop - 1)
        return _add_up(self.own.rows(own - tokens.start) * (own == indices).unsqueeze(1))


def _add_up(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x
