"""Builds a decoder's layers from its weights, allowing for differences between model families."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.engine.backends.base import Backend, Matrix, Norm, Projection
from gpu_worker.engine.config.rope import reorder_for_partial_rope, rotary_table
from gpu_worker.engine.config.spec import ExpertsSpec, ModelSpec, Rope
from gpu_worker.engine.models.experts import Experts
from gpu_worker.engine.models.weights import Weights


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm
    qkv: Projection
    rotary: Tensor
    window: int
    attention_out: Projection
    mlp_norm: Norm
    mlp: Projection


class LayerLoader:
    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend, max_context: int
    ) -> None:
        self._spec = spec
        self._family = spec.family
        self._weights = weights
        self._backend = backend
        self._max_context = max_context
        self._tables: dict[str, Tensor] = {}
        # Some families scale their embeddings up. Only norms read the residual, and a norm ignores
        # scale, so that multiplication is skipped. Instead, everything that is added to the
        # residual is scaled down by this factor, and the norms' epsilon by its square.
        self._residual_scale = spec.hidden_size**-0.5 if spec.family.scales_embeddings else 1

    def embeddings(self) -> tuple[Matrix, Matrix]:
        """Return the input embedding and the output head, which are shared if they are equal.

        A model with tied embeddings may store either table or both. If it stores two different
        tables, both are used.
        """
        spec, names = self._spec, ["model.embed_tokens", "lm_head"]
        if spec.tied_embeddings:
            names = [name for name in names if f"{name}.weight" in self._weights] or names
        tables = [self._take(name, spec.vocab_size, spec.hidden_size) for name in names]
        first, last = tables[0], tables[-1]
        embedding = self._backend.matrix(first)
        return embedding, embedding if first.equal(last) else self._backend.matrix(last)

    def layer(self, index: int) -> DecoderLayer:
        spec, prefix = self._spec, f"model.layers.{index}"
        rope, queries = spec.rope_overrides.get(index, spec.rope), spec.num_heads * spec.head_dim
        out: Projection = self._matrix(f"{prefix}.self_attn.o_proj", spec.hidden_size, queries)
        if spec.experts and index in spec.experts.layers:
            mlp = self._experts(f"{prefix}.mlp", spec.experts)
        else:
            mlp = self._mlp(f"{prefix}.mlp", spec.intermediate_size)
        mlp_norm = f"{prefix}.post_attention_layernorm"
        if self._family.has_output_norms:
            out = _compose(out, self._output_norm(f"{prefix}.post_attention_layernorm"))
            mlp = _compose(mlp, self._output_norm(f"{prefix}.post_feedforward_layernorm"))
            mlp_norm = f"{prefix}.pre_feedforward_layernorm"
        return DecoderLayer(
            attention_norm=self.residual_norm(f"{prefix}.input_layernorm"),
            qkv=self._qkv(f"{prefix}.self_attn", rope),
            rotary=self._rotary(rope),
            window=spec.windows.get(index, 0),
            attention_out=out,
            mlp_norm=self.residual_norm(mlp_norm),
            mlp=mlp,
        )

    def residual_norm(self, name: str) -> Norm:
        weight = self._norm_weight(name, self._spec.hidden_size)
        return self._backend.norm(weight, self._spec.norm_epsilon * self._residual_scale**2)

    def _output_norm(self, name: str) -> Projection:
        weight = self._norm_weight(name, self._spec.hidden_size) * self._residual_scale
        return self._backend.grouped_norm(weight.unsqueeze(0), self._spec.norm_epsilon)

    def _qkv(self, prefix: str, rope: Rope | None) -> Projection:
        spec, keys = self._spec, self._spec.num_kv_heads * self._spec.head_dim
        widths = {"q": spec.num_heads * spec.head_dim, "k": keys, "v": keys}
        q, k, v = self._parallel_weights(prefix, "qkv", widths)
        weight = torch.cat(
            [
                reorder_for_partial_rope(q, rope, spec.head_dim),
                reorder_for_partial_rope(k, rope, spec.head_dim),
                v,
            ]
        )
        if self._family.has_qkv_bias:
            biases = [
                self._weights.take(f"{prefix}.{part}_proj.bias", n) for part, n in widths.items()
            ]
            matmul = self._backend.biased(weight, torch.cat(biases))
        else:
            matmul = self._backend.matrix(weight)
        return _compose(matmul, self._head_norms(prefix)) if self._family.has_head_norms else matmul

    def _head_norms(self, prefix: str) -> Projection:
        spec = self._spec
        q, k = (self._norm_weight(f"{prefix}.{part}_norm", spec.head_dim) for part in "qk")
        if spec.query_scalar:
            q *= (spec.head_dim / spec.query_scalar) ** 0.5
        weight = torch.stack([q] * spec.num_heads + [k] * spec.num_kv_heads)
        return self._backend.grouped_norm(weight, spec.norm_epsilon)

    def _mlp(self, prefix: str, inner: int) -> Projection:
        gate, up = self._parallel_weights(prefix, "gate_up", {"gate": inner, "up": inner})
        down = self._take(f"{prefix}.down_proj", self._spec.hidden_size, inner)
        return self._gated_mlp(gate, up, down)

    def _gated_mlp(self, gate: Tensor, up: Tensor, down: Tensor) -> Projection:
        gated = self._backend.gated(gate, up, self._family.activation)
        return _compose(gated, self._backend.matrix(down))

    def _experts(self, prefix: str, experts: ExpertsSpec) -> Projection:
        count, hidden, inner = experts.count, self._spec.hidden_size, experts.intermediate_size
        router, prefix = self._matrix(f"{prefix}.gate", count, hidden), f"{prefix}.experts"
        is_apart = f"{prefix}.0.down_proj.weight" in self._weights
        if is_apart or f"{prefix}.down_proj" not in self._weights:
            mlps = [self._mlp(f"{prefix}.{n}", inner) for n in range(count)]
        else:
            # transformers 5 stacks the experts, and puts each one's gate above its up projection.
            gates_and_ups = self._weights.take(f"{prefix}.gate_up_proj", count, 2 * inner, hidden)
            downs = self._weights.take(f"{prefix}.down_proj", count, hidden, inner)
            mlps = list(map(self._gated_mlp, *gates_and_ups.chunk(2, dim=1), downs))
        return Experts(experts, router, mlps)

    def _parallel_weights(
        self, prefix: str, fused_name: str, widths: dict[str, int]
    ) -> list[Tensor]:
        """Return the weights of projections that share an input, whether stored fused or apart."""
        hidden = self._spec.hidden_size
        if self._family.has_fused_weights:
            fused = self._take(f"{prefix}.{fused_name}_proj", sum(widths.values()), hidden)
            return list(fused.split(list(widths.values())))
        return [
            self._take(f"{prefix}.{part}_proj", width, hidden) for part, width in widths.items()
        ]

    def _rotary(self, rope: Rope | None) -> Tensor:
        if str(rope) not in self._tables:
            table = rotary_table(rope, self._spec.head_dim, self._max_context)
            self._tables[str(rope)] = table.to(self._backend.device)
        return self._tables[str(rope)]

    def _norm_weight(self, name: str, size: int) -> Tensor:
        return self._take(name, size).float() + self._family.norm_offset

    def _matrix(self, name: str, *shape: int) -> Matrix:
        return self._backend.matrix(self._take(name, *shape))

    def _take(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(f"{name}.weight", *shape)


def _compose(first: Projection, second: Projection) -> Projection:
    return lambda x: second(first(x))
