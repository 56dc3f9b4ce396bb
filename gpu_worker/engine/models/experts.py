"""A mixture of experts: each token goes through the few MLPs that a router chooses for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Projection
from gpu_worker.engine.config.spec import ExpertsSpec


@dataclass(frozen=True)
class Experts:
    spec: ExpertsSpec
    router: Projection
    mlps: list[Projection]

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) == 0:
            return x
        router_weights, chosen = self.router(x).float().softmax(-1).topk(self.spec.per_token)
        if self.spec.normalizes_router_weights:
            router_weights /= router_weights.sum(-1, keepdim=True)
        # Sort the rows by expert, so that each expert reads its weights once for all of its rows.
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=self.spec.count).tolist()
        inputs = zip(self.mlps, x[order // self.spec.per_token].split(counts), strict=True)
        outputs = torch.cat([mlp(rows) for mlp, rows in inputs if len(rows)])
        by_row = outputs[order.argsort()].view(*chosen.shape, -1)
        return torch.sum(by_row * router_weights.unsqueeze(-1), 1).to(x.dtype)
