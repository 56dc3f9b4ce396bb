"""The transformer decoder that all text generation models share, on any backend."""

from torch import Tensor

from gpu_worker.engine.backends.base import Attend, Backend
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.models.layers import LayerLoader
from gpu_worker.engine.models.sharding import WHOLE_MODEL, Shard
from gpu_worker.engine.models.weights import Weights
from gpu_worker.engine.options import Quantization


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        backend: Backend,
        max_context: int,
        quantize: Quantization = "none",
        shard: Shard = WHOLE_MODEL,
    ) -> None:
        self.spec = spec
        self.backend = backend
        self.max_context = max_context
        self.quantize = quantize
        self.shard = shard
        loader = LayerLoader(spec, weights, backend, max_context, quantize, shard)
        self.embedding, self.head = loader.embeddings()
        self.layers = [loader.layer(index) for index in range(spec.num_layers)]
        self.norm = loader.residual_norm("model.norm")

    def forward(self, token_ids: Tensor, sampled_rows: Tensor, attend: Attend) -> Tensor:
        """Run the model on a step's tokens, and return the logits of the sampled rows."""
        return self.head(self.hidden_states(token_ids, sampled_rows, attend))

    def hidden_states(self, token_ids: Tensor, sampled_rows: Tensor, attend: Attend) -> Tensor:
        """Return the input of the output head, for the sampled rows."""
        residual, update = self.embedding.rows(token_ids), None
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            attended = attend(index, qkv, layer.rotary)
            if layer is self.layers[-1]:
                # All keys and values are cached by now, so keep only the rows that need logits.
                attended = self.backend.select(attended, sampled_rows)
                residual = self.backend.select(residual, sampled_rows)
            update = layer.mlp(layer.mlp_norm(residual, layer.attention_out(attended)))
        return self.norm(residual, update)
