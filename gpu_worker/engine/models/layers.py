"""Builds a decoder's layers from its weights, allowing for differences between model families."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Backend, Matrix, Norm, Projection
from gpu_worker.engine.backends.quantization import (
    Weight,
    concatenate,
    made_alike,
    scaled,
    to_dense,
)
from gpu_worker.engine.config.rope import partial_rope_order, rotary_table
from gpu_worker.engine.config.spec import ExpertsSpec, ModelSpec, Rope
from gpu_worker.engine.models.matrices import MatrixReader, StoredMatrix
from gpu_worker.engine.models.sharding import Shard
from gpu_worker.engine.models.weights import Weights
from gpu_worker.engine.options import Quantization


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm
    qkv: Projection
    rotary: Tensor
    attention_out: Projection
    mlp_norm: Norm
    mlp: Projection


class LayerLoader:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        backend: Backend,
        max_context: int,
        quantize: Quantization,
        shard: Shard,
    ) -> None:
        self._spec = spec
        self._family = spec.family
        self._weights = weights
        self._matrices = MatrixReader(weights, backend.device, spec.quantization, quantize)
        self._backend = backend
        self._shard = shard
        self._max_context = max_context
        self._tables: dict[str, Tensor] = {}
        # Some families scale their embeddings up. Only norms read the residual, and a norm ignores
        # scale, so that multiplication is skipped. Instead, everything that is added to the
        # residual is scaled down by this factor, and the norms' epsilon by its square. Granite
        # scales its layers' outputs too, so its embeddings are scaled by the difference.
        scales_up = spec.hidden_size**0.5 if spec.family.scales_embeddings else 1
        self.residual_scale = 1 / (scales_up * spec.residual_multiplier)
        self._table_scale = spec.embedding_multiplier / spec.residual_multiplier

    def embeddings(self) -> tuple[Matrix, Matrix]:
        """Return the input embedding and the output head, which are shared if they are equal.

        A model with tied embeddings may store either table or both. If it stores two different
        tables, both are used.
        """
        spec, names = self._spec, ["model.embed_tokens", "lm_head"]
        if spec.tied_embeddings:
            names = list(filter(self._matrices.has, names)) or names
        shape, tokens = (spec.vocab_size, spec.hidden_size), self._shard.vocabulary(spec.vocab_size)
        tables = [self._matrices.open(n, *shape, is_sensitive=True).read(tokens) for n in names]
        if self._table_scale != 1:
            tables = [scaled(table, self._table_scale) for table in tables]
        first, last = tables[0], tables[-1]
        is_shared = first is last or _are_equal(first, last)
        # The kernels look up rows in no quantised matrix but that of `--quantize int8`.
        if spec.quantization and not isinstance(first, Tensor):
            first, is_shared = to_dense(first), False
        embedding = self._backend.matrix(first)
        head = embedding if is_shared else self._backend.matrix(last)
        whole = self._shard.whole_vocabulary
        return whole(embedding, spec.vocab_size), whole(head, spec.vocab_size)

    def layer(self, index: int) -> DecoderLayer:
        spec, prefix = self._spec, f"model.layers.{index}"
        rope, queries = spec.rope_overrides.get(index, spec.rope), spec.num_heads * spec.head_dim
        stored = self._matrices.open(f"{prefix}.self_attn.o_proj", spec.hidden_size, queries)
        own = stored.read(columns=self._shard.heads(spec.num_heads, spec.head_dim))
        out = self._shard.summed(self._backend.matrix(own))
        if spec.experts and index in spec.experts.layers:
            mlp = self._shard.summed(self._experts(f"{prefix}.mlp", spec.experts))
        else:
            mlp = self._shard.summed(self._mlp(f"{prefix}.mlp"))
        mlp_norm = f"{prefix}.post_attention_layernorm"
        if self._family.has_output_norms:
            out = _compose(out, self._output_norm(f"{prefix}.post_attention_layernorm"))
            mlp = _compose(mlp, self._output_norm(f"{prefix}.post_feedforward_layernorm"))
            mlp_norm = f"{prefix}.pre_feedforward_layernorm"
        qkv, input_factors = self._qkv(f"{prefix}.self_attn", rope)
        return DecoderLayer(
            attention_norm=self.residual_norm(f"{prefix}.input_layernorm", input_factors),
            qkv=qkv,
            rotary=self._rotary(rope),
            attention_out=out,
            mlp_norm=self.residual_norm(mlp_norm),
            mlp=mlp,
        )

    def final_norm(self) -> Norm:
        """Return the last norm, which also undoes any scaling of the output head."""
        return self.residual_norm("model.norm", 1 / (self._table_scale * self._spec.logits_divisor))

    def residual_norm(self, name: str, factors: Tensor | float = 1) -> Norm:
        weight = self._norm_weight(name, self._spec.hidden_size) * factors
        return self._backend.norm(weight, self._spec.norm_epsilon * self.residual_scale**2)

    def _output_norm(self, name: str) -> Projection:
        weight = self._norm_weight(name, self._spec.hidden_size) * self.residual_scale
        return self._backend.grouped_norm(weight.unsqueeze(0), self._spec.norm_epsilon)

    def _qkv(self, prefix: str, rope: Rope | None) -> tuple[Projection, Tensor | float]:
        """Return the projection, and the factors by which its input must be multiplied."""
        spec, head_dim = self._spec, self._spec.head_dim
        heads = {"q": spec.num_heads, "k": spec.num_kv_heads, "v": spec.num_kv_heads}
        widths = {part: count * head_dim for part, count in heads.items()}
        own = {part: self._shard.heads(count, head_dim) for part, count in heads.items()}
        # Of all the matrices, the values' loses most to rounding and gains most from balancing.
        stored, factors = self._matrices.balance(self._open_parallel(prefix, "qkv", widths))
        q, k, v = (matrix.read(rows) for matrix, rows in zip(stored, own.values(), strict=True))
        q, k = (each[partial_rope_order(rope, head_dim, len(each))] for each in (q, k))
        weight = concatenate([q, k, v])
        if self._family.has_qkv_bias:
            biases = [
                self._weights.take(f"{prefix}.{part}_proj.bias", width)[own[part]]
                for part, width in widths.items()
            ]
            matmul = self._backend.biased(weight, torch.cat(biases))
        else:
            matmul = self._backend.matrix(weight)
        if self._family.has_head_norms:
            matmul = _compose(matmul, self._head_norms(prefix))
        return matmul, factors

    def _head_norms(self, prefix: str) -> Projection:
        spec = self._shard.local_spec(self._spec)
        q, k = (self._norm_weight(f"{prefix}.{part}_norm", spec.head_dim) for part in "qk")
        if spec.query_scalar:
            q *= (spec.head_dim / spec.query_scalar) ** 0.5
        weight = torch.stack([q] * spec.num_heads + [k] * spec.num_kv_heads)
        return self._backend.grouped_norm(weight, spec.norm_epsilon)

    def _mlp(self, prefix: str) -> Projection:
        inner = self._spec.intermediate_size
        gate_up, down = self._read_mlp(inner, *self._open_mlp(prefix, inner))
        gated = self._backend.gated(gate_up, self._family.activation)
        return _compose(gated, self._backend.matrix(down))

    def _experts(self, prefix: str, experts: ExpertsSpec) -> Projection:
        count, hidden, inner = experts.count, self._spec.hidden_size, experts.intermediate_size
        router = self._matrices.open(f"{prefix}.gate", count, hidden, is_sensitive=True).read()
        prefix = f"{prefix}.experts"
        if f"{prefix}.0.down_proj.weight" in self._weights or not self._has_stacked(prefix):
            stored = [self._open_mlp(f"{prefix}.{n}", inner) for n in range(count)]
        else:
            # transformers 5 stacks the experts, and puts each one's gate above its up projection.
            gate_ups = self._weights.take(f"{prefix}.gate_up_proj", count, 2 * inner, hidden)
            downs = self._weights.take(f"{prefix}.down_proj", count, hidden, inner)
            stored = [
                [self._matrices.of_tensor(prefix, part) for part in parts]
                for parts in zip(*gate_ups.chunk(2, dim=1), downs, strict=True)
            ]
        mlps = [self._read_mlp(inner, *parts) for parts in stored]
        stacks = map(made_alike, zip(*mlps, strict=True))
        return self._backend.experts(experts, self._family.activation, router, *stacks)

    def _has_stacked(self, prefix: str) -> bool:
        return f"{prefix}.down_proj" in self._weights and f"{prefix}.gate_up_proj" in self._weights

    def _open_mlp(self, prefix: str, inner: int) -> list[StoredMatrix]:
        gate, up = self._open_parallel(prefix, "gate_up", {"gate": inner, "up": inner})
        return [gate, up, self._matrices.open(f"{prefix}.down_proj", self._spec.hidden_size, inner)]

    def _read_mlp(
        self, inner: int, gate: StoredMatrix, up: StoredMatrix, down: StoredMatrix
    ) -> tuple[Weight, Weight]:
        """Return this rank's gate and up projections as one matrix, and its down projection."""
        # The inner features may come in any order, so they take the one that suits `down`.
        span = self._shard.mlp(inner)
        own = span if down.column_order is None else down.column_order[span]
        return concatenate([gate.read(own), up.read(own)]), down.read(columns=own)

    def _open_parallel(
        self, prefix: str, fused_name: str, widths: dict[str, int]
    ) -> list[StoredMatrix]:
        """Open the matrices of projections that share an input, whether stored fused or apart."""
        hidden, sizes = self._spec.hidden_size, list(widths.values())
        if self._family.has_fused_weights:
            fused = self._matrices.open(f"{prefix}.{fused_name}_proj", sum(sizes), hidden)
            return [fused.from_row(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
        return [self._matrices.open(f"{prefix}.{p}_proj", n, hidden) for p, n in widths.items()]

    def _rotary(self, rope: Rope | None) -> Tensor:
        if str(rope) not in self._tables:
            table = rotary_table(rope, self._spec.head_dim, self._max_context)
            if self._spec.query_scalar and not self._family.has_head_norms:
                # The table multiplies both the queries and the keys.
                table *= (self._spec.head_dim / self._spec.query_scalar) ** 0.25
            self._tables[str(rope)] = table.to(self._backend.device)
        return self._tables[str(rope)]

    def _norm_weight(self, name: str, size: int) -> Tensor:
        return self._weights.take(f"{name}.weight", size).float() + self._family.norm_offset


def _are_equal(first: Weight, second: Weight) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        is_dense = isinstance(first, Tensor) and isinstance(second, Tensor)
        return is_dense and not to_dense(first).is_meta and to_dense(first).equal(to_dense(second))
    return first.values.equal(second.values) and first.scales.equal(second.scales)


def _compose(first: Projection, second: Projection) -> Projection:
    return lambda x: second(first(x))
