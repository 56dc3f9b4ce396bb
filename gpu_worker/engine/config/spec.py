"""The architecture and sizes of decoder and encoder models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from gpu_worker.engine.config.families import LLAMA, Family

Rope = dict[str, Any]  # This is the `rope_parameters` dict of transformers.
Packing = Literal["awq", "compressed-tensors", "gptq", "gptq_v2", "mxfp4"]
Task = Literal["generate", "embed", "classify"]


class Heads(Protocol):
    """The shape of a layer's attention, which is all that a KV cache knows of its model."""

    @property
    def num_heads(self) -> int: ...
    @property
    def num_kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...


class HeadShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    layers: frozenset[int]
    count: int
    per_token: int
    intermediate_size: int
    normalizes_router_weights: bool


@dataclass(frozen=True, kw_only=True)
class QuantizationSpec:
    """How a checkpoint's quantised matrices are stored. It may also have dense ones."""

    packing: Packing
    bits: int
    # These are the (rows, columns) that may share a scale, besides a row and a whole matrix.
    blocks: frozenset[tuple[int, int]]
    # The checkpoint was made for matmuls that round their inputs to 8 bits as well.
    rounds_activations: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The architecture of a decoder model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_context: int
    norm_epsilon: float
    rope: Rope | None  # None means no rotary embeddings.
    tied_embeddings: bool
    family: Family = LLAMA
    # This maps a layer's index to its RoPE settings, if they differ from `rope`.
    rope_overrides: Mapping[int, Rope | None] = field(default_factory=dict)
    # This maps a layer's index to its sliding window, if the layer has one.
    windows: Mapping[int, int] = field(default_factory=dict)
    # If this is set, attention scores are divided by its square root instead of head_dim's.
    query_scalar: float | None = None
    # Granite multiplies its embeddings and each layer's outputs by these, and divides its logits.
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_divisor: float = 1
    experts: ExpertsSpec | None = None
    quantization: QuantizationSpec | None = None
    # This is max_position_embeddings. YaRN can make `max_context` larger.
    configured_context: int | None = None
    # This names a setting that is not implemented, and has no effect within `max_context`.
    context_limited_by: str = ""

    @property
    def default_context(self) -> int:
        """Return the context length to use when --max-context is not given.

        LongRoPE models default to their original context, because a longer context switches every
        position to different RoPE factors.
        """
        if self.rope and self.rope["rope_type"] == "longrope":
            return int(min(self.max_context, self.rope["original_max_position_embeddings"]))
        return min(self.max_context, self.configured_context or self.max_context)

    @property
    def widths(self) -> dict[str, int]:
        """Return, by name, the sizes that must be multiples of the CPU kernels' block size."""
        widths = {n: getattr(self, n) for n in ("hidden_size", "intermediate_size", "head_dim")}
        if self.experts:
            widths["moe_intermediate_size"] = self.experts.intermediate_size
        return widths

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim

    @property
    def num_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        layers = self.num_layers * (attention + 3 * self.intermediate_size)
        if experts := self.experts:
            inner = experts.count * experts.intermediate_size
            layers += len(experts.layers) * 3 * (inner - self.intermediate_size)
        return self.hidden_size * layers + self.num_embedding_parameters

    @property
    def num_embedding_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_token_types: int
    first_position: int
    max_context: int
    norm_epsilon: float
    num_labels: int = 0  # A classifier has this many outputs, and an embedding model has none.
    quantization: None = None

    @property
    def widths(self) -> dict[str, int]:
        return {"hidden_size": self.hidden_size, "intermediate_size": self.intermediate_size}

    @property
    def num_parameters(self) -> int:
        layers = self.num_layers * (4 * self.hidden_size + 2 * self.intermediate_size)
        return self.hidden_size * layers + self.num_embedding_parameters

    @property
    def num_embedding_parameters(self) -> int:
        return self.hidden_size * self.vocab_size


@dataclass(frozen=True, kw_only=True)
class AdaptedSpec:
    """A model whose layers are transformers' own code."""

    architecture: str
    task: Task
    # These are transformers' class of the model, and its config.
    model_class: Any
    config: Any
    vocab_size: int
    hidden_size: int
    max_context: int
    default_context: int
    context_limited_by: str
    num_parameters: int
    num_embedding_parameters: int
    quantization: QuantizationSpec | None


DecoderSpec = ModelSpec | AdaptedSpec
AnySpec = ModelSpec | EncoderSpec | AdaptedSpec


def generates(spec: AnySpec) -> bool:
    return spec.task == "generate" if isinstance(spec, AdaptedSpec) else isinstance(spec, ModelSpec)
