"""The Llama decoder, written against a backend's kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Attend, Backend, Matrix, Norm, Projection
from gpu_worker.engine.batch import Batch
from gpu_worker.engine.models.checkpoint import Weights
from gpu_worker.engine.models.rope import rotary_table
from gpu_worker.engine.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    attention_out: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend, max_context: int
    ) -> None:
        self.spec = spec
        self.backend = backend
        self.max_context = max_context
        self.embedding, self.head = _load_embeddings(spec, weights, backend)
        self.layers = [_load_layer(spec, weights, backend, i) for i in range(spec.num_layers)]
        self.norm = backend.norm(
            weights.take("model.norm.weight", spec.hidden_size), spec.norm_epsilon
        )
        self.rotary = rotary_table(spec, max_context).to(backend.device)

    def forward(self, batch: Batch, attend: Attend) -> Tensor:
        """The logits for `batch.sampled_rows`."""
        residual, update = self.embedding.rows(batch.token_ids), None
        for index, layer in enumerate(self.layers):
            mixed = attend(index, layer.qkv(layer.attention_norm(residual, update)), self.rotary)
            if layer is self.layers[-1]:
                # The other rows have left their keys and values, and nothing more reads them.
                mixed = self.backend.select(mixed, batch.sampled_rows)
                residual = self.backend.select(residual, batch.sampled_rows)
            update = layer.down(layer.gate_up(layer.mlp_norm(residual, layer.attention_out(mixed))))
        return self.head(self.norm(residual, update))


def _load_embeddings(spec: ModelSpec, weights: Weights, backend: Backend) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may store either table, or both. If both differ, both count."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if spec.tied_embeddings:
        names = [name for name in names if name in weights] or names
    tables = [weights.take(name, spec.vocab_size, spec.hidden_size) for name in names]
    embedding = backend.matrix(tables[0])
    return embedding, embedding if tables[0].equal(tables[-1]) else backend.matrix(tables[-1])


def _load_layer(spec: ModelSpec, weights: Weights, backend: Backend, index: int) -> Layer:
    def take(name: str, *shape: int) -> Tensor:
        return weights.take(f"model.layers.{index}.{name}.weight", *shape)

    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    widths = {"q": queries, "k": keys, "v": keys}
    qkv = [take(f"self_attn.{part}_proj", width, hidden) for part, width in widths.items()]
    return Layer(
        attention_norm=backend.norm(take("input_layernorm", hidden), spec.norm_epsilon),
        qkv=backend.matrix(torch.cat(qkv)),
        attention_out=backend.matrix(take("self_attn.o_proj", hidden, queries)),
        mlp_norm=backend.norm(take("post_attention_layernorm", hidden), spec.norm_epsilon),
        gate_up=backend.gated(
            take("mlp.gate_proj", inner, hidden), take("mlp.up_proj", inner, hidden)
        ),
        down=backend.matrix(take("mlp.down_proj", hidden, inner)),
    )
