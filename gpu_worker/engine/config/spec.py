"""The shapes of models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_worker.engine.config.families import LLAMA, Family

Rope = dict[str, Any]  # transformers' rope_parameters


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    layers: frozenset[int]
    count: int
    per_token: int
    intermediate_size: int
    shares_add_to_one: bool


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Of a decoder."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_context: int
    norm_epsilon: float
    rope: Rope | None  # None rotates nothing
    tied_embeddings: bool
    family: Family = LLAMA
    other_ropes: Mapping[int, Rope | None] = field(default_factory=dict)  # by layer
    windows: Mapping[int, int] = field(default_factory=dict)  # of the layers that have one
    query_scalar: float | None = None  # scores are divided by its root, and not by head_dim's
    experts: ExpertsSpec | None = None

    @property
    def default_context(self) -> int:
        """LongRoPE turns every position another way once the context is longer than this."""
        if self.rope and self.rope["rope_type"] == "longrope":
            return int(min(self.max_context, self.rope["original_max_position_embeddings"]))
        return self.max_context

    @property
    def widths(self) -> dict[str, int]:
        """Those that kernels step through."""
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
        return self.hidden_size * (layers + self.vocab_size * (1 if self.tied_embeddings else 2))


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

    @property
    def widths(self) -> dict[str, int]:
        return {"hidden_size": self.hidden_size, "intermediate_size": self.intermediate_size}

    @property
    def num_parameters(self) -> int:
        layers = self.num_layers * (4 * self.hidden_size + 2 * self.intermediate_size)
        return self.hidden_size * (layers + self.vocab_size)
