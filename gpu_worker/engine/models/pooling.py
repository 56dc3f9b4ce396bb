"""Turns the rows of each text's tokens into one vector, as a sentence-transformers model does."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpu_worker.engine.backends.base import Projection
from gpu_worker.engine.config.sentence import SentenceModule, SentenceSpec, dense_activation
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.models.weights import SafetensorsWeights
from gpu_worker.engine.request import Request


def _reduce(how: str, x: Tensor, lengths: Tensor, _: Tensor | None = None) -> Tensor:
    # The checks that `unsafe` turns off would make the host wait for a GPU.
    return torch.segment_reduce(x, how, lengths=lengths, unsafe=True)


def _weighted_mean(x: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
    weights = positions.float().unsqueeze(1) + 1
    return _reduce("sum", x * weights, lengths) / _reduce("sum", weights, lengths)


# Each takes the rows of all texts, the texts' lengths and the rows' positions.
POOLINGS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda x, lengths, _: x[lengths.cumsum(0) - lengths],
    "lasttoken": lambda x, lengths, _: x[lengths.cumsum(0) - 1],
    "max": partial(_reduce, "max"),
    "mean": partial(_reduce, "mean"),
    "mean_sqrt_len_tokens": lambda x, n, _: _reduce("sum", x, n) / n.sqrt().unsqueeze(1),
    "weightedmean": _weighted_mean,
}


class Pooler:
    def __init__(self, spec: SentenceSpec, device: torch.device) -> None:
        self._spec = spec
        self._steps = [_load_step(module, device) for module in spec.later_modules]

    def __call__(self, x: Tensor, requests: Sequence[Request]) -> Tensor:
        """Return float32 vectors, shaped [text, feature]."""
        lengths = np.array([len(request.prompt) for request in requests])
        skipped = np.minimum([request.unpooled_tokens for request in requests], lengths - 1)
        positions = np.concatenate(list(map(np.arange, lengths)))
        if skipped.any():
            kept = np.flatnonzero(positions >= skipped.repeat(lengths))
            x, positions = x[upload(kept, x.device)], positions[kept]
        inputs = x.float(), upload(lengths - skipped, x.device), upload(positions, x.device)
        pooled = torch.cat([POOLINGS[mode](*inputs) for mode in self._spec.poolings], 1)
        for step in self._steps:
            pooled = step(pooled)
        return pooled[:, : self._spec.truncate_dim]


def _load_step(module: SentenceModule, device: torch.device) -> Projection:
    if module.kind in ("Dropout", "Normalize"):
        return F.normalize if module.kind == "Normalize" else nn.Identity()
    with SafetensorsWeights(module.folder) as stored:
        weights = {
            name.removeprefix("model."): stored.take(name).to(device, torch.float32, copy=True)
            for name in stored.untaken
        }
    if module.kind == "LayerNorm":
        weight, bias = weights["norm.weight"], weights["norm.bias"]
        return lambda x: F.layer_norm(x, weight.shape, weight, bias)
    activation, skip = getattr(nn, dense_activation(module))(), weights.get("residual.weight")

    def dense(x: Tensor) -> Tensor:
        out: Tensor = activation(F.linear(x, weights["linear.weight"], weights.get("linear.bias")))
        if not module.config.get("use_residual"):
            return out
        return out + (x if skip is None else F.linear(x, skip))

    return dense
