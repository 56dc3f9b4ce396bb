"""The interface between a model and a backend's kernels.

A backend turns weights into callables, so it may store the weights in any layout. The backend also
decides the dtype of the activations, whose shape is [rows, features], with one row per token.

A forward pass that is given to `Backend.record` may read the residual many times, but any other
result only once, because the backend may then reuse that result's buffer.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.engine.backends.quantization import Weight
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ExpertsSpec, Heads, QuantizationSpec
from gpu_worker.engine.options import Quantization
from gpu_worker.engine.sampling.sampler import SamplingKernels

Projection = Callable[[Tensor], Tensor]
# A forward pass takes the step's token ids, which are on the device, and the rest of its input.
Forward = Callable[[Tensor, StepInput], Tensor]

KV_SCALE_BYTES = 4  # An int8 cache has a float32 scale for each head of each key and value.


class Matrix(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T`."""

    def rows(self, indices: Tensor) -> Tensor:
        """Return `weight[indices]`. This lets tied embeddings share the output head's weights."""


class Norm(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Add `update`, if any, to `residual` in place, and return the RMS-normalised sum."""


class Stack(Protocol):
    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Multiply each row by the matrices that its row of `chosen` names. Each gives a row."""


class Scoring(NamedTuple):
    """How a layer's attention differs from a causal softmax of the scaled dot products."""

    softcap: float = 0  # Unless this is 0, a score becomes softcap * tanh(score / softcap).
    # Each head's softmax has one more score, which has no value. These scores are float32.
    sinks: Tensor | None = None
    # Each row also sees the later rows that the step's `lookahead` gives it.
    looks_ahead: bool = False


PLAIN = Scoring()


class DeltaInput(NamedTuple):
    """A step's rows for a layer with the gated delta rule."""

    mixed: Tensor  # A row has queries, keys and then values, which have yet to be convolved.
    # These are float32, with a column for each value head. A decay multiplies the state, and a
    # rate says how much of its error a token corrects.
    decays: Tensor
    rates: Tensor


class DeltaStates(NamedTuple):
    """One such layer's float32 states. The backend may order each head's values as it likes."""

    histories: Tensor  # These are the last rows of `mixed`, as [slot, taps - 1, channel].
    matrices: Tensor  # The shape is [slot, value head, key_dim, value_dim].


class Attend(Protocol):
    def __call__(
        self, layer: int, qkv: Tensor, rotary: Tensor | None, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Apply rotary embeddings, cache the keys and values, and compute causal attention.

        All of the step's keys and values are cached before any attention is computed, because one
        sequence may read a prefix that another writes in the same step. If the layer has a sliding
        window, each token attends to only that many of the latest tokens, itself included.
        """


class KVCache(Protocol):
    def attention(self, step: StepInput) -> Attend:
        """Prepare a step's attention metadata, and return the function that each layer calls."""


class GraphShape(NamedTuple):
    """The most rows, sequences and pages per table that a CUDA graph's step may have."""

    rows: int
    sequences: int  # This also limits the sampled rows.
    width: int


@runtime_checkable
class CapturableCache(KVCache, Protocol):
    """A cache whose kernels read all that varies between steps from named int32 arrays."""

    # If this is false, only steps with one row for each sequence can be captured.
    captures_prefills: bool

    def table_widths(self, most: int) -> list[int]:
        """Return the widths of page table to capture graphs for, in ascending order."""

    def suits_graph(self, step: StepInput) -> bool:
        """Return whether the step should replay a graph, if there is one with enough rows."""

    def plan_sizes(self, shape: GraphShape) -> dict[str, int]:
        """Return the size of each array. Filled with zeros, they describe an empty step."""

    def plan(self, step: StepInput, shape: GraphShape | None) -> dict[str, NDArray[Any]]: ...

    def static_attention(self, arrays: Mapping[str, Tensor], shape: GraphShape) -> Attend: ...


class Backend(SamplingKernels, Protocol):
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    weight_dtype: torch.dtype  # This is for the weights that are not quantised.
    kv_dtype: torch.dtype
    page_size: int
    # If this is true, calls queue work on the device and return at once. The engine can then
    # prepare a step while the previous step runs, and capture CUDA graphs.
    is_asynchronous: bool

    def describe(self) -> str: ...

    def matrix(self, weight: Weight) -> Matrix: ...

    def biased(
        self, weight: Weight, bias: Tensor, activation: Activation | None = None
    ) -> Projection:
        """Return a function that computes `x @ weight.T + bias`, and then any activation."""

    def gated(self, gate_up: Weight, activation: Activation = "silu") -> Projection:
        """Return a function that computes `activation(x @ gate.T) * (x @ up.T)`.

        `gate_up` has the rows of `gate`, and then those of `up`.
        """

    def experts(
        self,
        spec: ExpertsSpec,
        activation: Activation,
        router: Weight,
        gate_ups: Sequence[Weight],
        downs: Sequence[Weight],
    ) -> Projection:
        """Return a function that takes each row through the gated MLPs that the router chooses."""

    def stack(self, weights: Sequence[Weight]) -> Stack:
        """Return matrices of one shape, for experts whose routing and activation are not ours."""

    def gated_delta(
        self, rows: DeltaInput, taps: Tensor, states: DeltaStates, step: StepInput
    ) -> Tensor:
        """Convolve the rows with the float32 `taps`, [tap, channel], and apply the delta rule.

        Each sequence's states, in its slot, are moved past its rows.
        """

    def norm(self, weight: Tensor, epsilon: float) -> Norm: ...

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        """Return a function that RMS-normalises groups of features, such as heads, separately.

        `weight` is [groups, features per group]. The groups lie at the start of each row, and any
        features after them are left unchanged. The function may overwrite its input.
        """

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`, where `rows` is the step's `sampled_rows`."""

    def attend_unmasked(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Let each token see all of its sequence, with no cache, as in a vision tower.

        The inputs and the result all have one shape, [sequence, head, token, feature].
        """

    def allocate_cache(self, spec: Heads, layout: CacheLayout, num_pages: int) -> KVCache: ...

    def between_light_operations(self, rows: int, width: int) -> AbstractContextManager[object]:
        """Return a context for a step in which torch makes only cheap passes over rows like these.

        The backend may then keep the cores for its own kernels.
        """

    def record(self, forward: Forward) -> Forward:
        """Return an equivalent of `forward` that may be faster.

        Each call of the returned function may overwrite the result of the previous call.
        """


def page_bytes(backend: Backend, spec: Heads, layout: CacheLayout) -> int:
    head = spec.head_dim * backend.kv_dtype.itemsize
    head += KV_SCALE_BYTES if backend.kv_dtype == torch.int8 else 0
    return 2 * layout.layers_per_page * backend.page_size * spec.num_kv_heads * head


def describe(backend: Backend, stored: QuantizationSpec | None, quantize: Quantization) -> str:
    """Describe the backend and its dtypes for the start-up log."""
    facts = [f"dtype {backend.dtype}"]
    if stored or quantize != "none":
        facts.append(
            f"weights quantised to {stored.bits} bits" if stored else f"weights {quantize}"
        )
    elif backend.weight_dtype != backend.dtype:
        facts.append(f"weights {backend.weight_dtype}")
    if backend.kv_dtype != backend.dtype:
        facts.append(f"keys and values {backend.kv_dtype}")
    return ", ".join([backend.describe(), *(fact.replace("torch.", "") for fact in facts)])
