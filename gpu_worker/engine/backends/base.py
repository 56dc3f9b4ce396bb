"""The interface between a model and a backend's kernels.

A backend turns weights into callables, so it may store the weights in any layout. The backend also
decides the dtype of the activations, whose shape is [rows, features], with one row per token.

A forward pass that is given to `Backend.record` may read the residual many times, but any other
result only once, because the backend may then reuse that result's buffer.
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
        """Return `x @ weight.T`."""

    def rows(self, indices: Tensor) -> Tensor:
        """Return `weight[indices]`. This lets tied embeddings share the output head's weights."""


class Norm(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Add `update`, if any, to `residual` in place, and return the RMS-normalised sum."""


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Tensor, rotary: Tensor, window: int = 0) -> Tensor:
        """Apply rotary embeddings, cache the keys and values, and compute causal attention.

        All of the step's keys and values are cached before any attention is computed, because one
        sequence may read a prefix that another writes in the same step. With a `window`, each token
        attends to only that many of the latest tokens, itself included.
        """


class KVCache(Protocol):
    def attention(self, step_input: StepInput) -> Attend:
        """Prepare a step's attention metadata, and return the function that each layer calls."""


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype  # This is the dtype of the KV cache.
    weight_dtype: torch.dtype
    page_size: int
    # If this is true, calls queue work on the device and return at once. The engine can then
    # prepare a step while the previous step runs, and capture CUDA graphs.
    is_asynchronous: bool

    def describe(self) -> str: ...

    def matrix(self, weight: Tensor) -> Matrix: ...

    def biased(self, weight: Tensor, bias: Tensor) -> Projection:
        """Return a function that computes `x @ weight.T + bias`."""

    def gated(self, gate: Tensor, up: Tensor, activation: Activation = "silu") -> Projection:
        """Return a function that computes `activation(x @ gate.T) * (x @ up.T)`."""

    def norm(self, weight: Tensor, epsilon: float) -> Norm: ...

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        """Return a function that RMS-normalises groups of features, such as heads, separately.

        `weight` is [groups, features per group]. The groups lie at the start of each row, and any
        features after them are left unchanged. The function may overwrite its input.
        """

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`, where `rows` is the step's `sampled_rows`."""

    def allocate_cache(self, spec: ModelSpec, num_pages: int) -> KVCache: ...

    def record(self, forward: Forward) -> Forward:
        """Return an equivalent of `forward` that may be faster.

        Each call of the returned function may overwrite the result of the previous call.
        """

    def sample(self, logits: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
        """Sample one token per row of logits, by the rules of `sampler.sample_with_draws`.

        Each row has its own settings and its own draw, which is a random number in (0, 1].
        """


def describe(backend: Backend) -> str:
    """Describe the backend and its dtypes for the start-up log."""
    weights = f", weights {backend.weight_dtype}" if backend.weight_dtype != backend.dtype else ""
    return backend.describe() + f", dtype {backend.dtype}{weights}".replace("torch.", "")
