"""What the decoder asks of a backend.

A backend turns weights into callables, so it may store them however its kernels like. It also
chooses the dtype of the activations, which are [rows, features] throughout. Only the residual may
be read more than once: a backend may reuse or never make any other result.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.request import Sampling

Projection = Callable[[Tensor], Tensor]
Forward = Callable[[StepInput], Tensor]


class Matrix(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """`x @ weight.T`"""

    def rows(self, indices: Tensor) -> Tensor:
        """`weight[indices]`, so that tied embeddings are stored once."""


class Norm(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS-normalised sum."""


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Tensor, rotary: Tensor, window: int = 0) -> Tensor:
        """Rotate queries and keys, cache keys and values, and attend causally.

        All of the batch is cached before any of it attends: one sequence may be reading a prefix
        that another writes in the same step. With a `window`, a token sees only that many, its own
        included.
        """


class KVCache(Protocol):
    def attention(self, batch: StepInput) -> Attend:
        """Do once for a step what all its layers would otherwise repeat."""


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype  # of the cache
    weight_dtype: torch.dtype
    page_size: int
    is_asynchronous: bool  # its calls only queue work, so steps can be overlapped and recorded

    def describe(self) -> str: ...

    def matrix(self, weight: Tensor) -> Matrix: ...

    def biased(self, weight: Tensor, bias: Tensor) -> Projection:
        """`x @ weight.T + bias`"""

    def gated(self, gate: Tensor, up: Tensor, activation: Activation = "silu") -> Projection:
        """`activation(x @ gate.T) * (x @ up.T)`"""

    def norm(self, weight: Tensor, epsilon: float) -> Norm: ...

    def part_norm(self, weight: Tensor, epsilon: float) -> Projection:
        """RMS-normalises the first parts of each row. `weight` is [part, feature]."""

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, for a batch's sampled rows."""

    def allocate_cache(self, spec: ModelSpec, num_pages: int) -> KVCache: ...

    def record(self, forward: Forward) -> Forward:
        """The same function, but perhaps faster. Each call may overwrite the last one's result."""

    def choose(self, logits: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
        """As `sampler.choose` does."""


def describe(backend: Backend) -> str:
    """With its types."""
    weights = f", weights {backend.weight_dtype}" if backend.weight_dtype != backend.dtype else ""
    return backend.describe() + f", dtype {backend.dtype}{weights}".replace("torch.", "")
