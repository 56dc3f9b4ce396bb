"""The one decoder of every family, written against a backend's kernels."""

from torch import Tensor

from gpu_worker.engine.backends.base import Attend, Backend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.models.layers import LayerLoader
from gpu_worker.engine.models.weights import Weights


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend, max_context: int
    ) -> None:
        self.spec = spec
        self.backend = backend
        self.max_context = max_context
        loader = LayerLoader(spec, weights, backend, max_context)
        self.embedding, self.head = loader.embeddings()
        self.layers = [loader.layer(index) for index in range(spec.num_layers)]
        self.norm = loader.residual_norm("model.norm")

    @property
    def can_be_recorded(self) -> bool:
        """Experts cannot, since which of them run depends on the tokens."""
        return self.spec.experts is None

    def forward(self, batch: StepInput, attend: Attend) -> Tensor:
        """The logits for `batch.sampled_rows`."""
        residual, update = self.embedding.rows(batch.token_ids), None
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            mixed = attend(index, qkv, layer.rotary, layer.window)
            if layer is self.layers[-1]:
                # The other rows have left their keys and values, and nothing more reads them.
                mixed = self.backend.select(mixed, batch.sampled_rows)
                residual = self.backend.select(residual, batch.sampled_rows)
            update = layer.mlp(layer.mlp_norm(residual, layer.attention_out(mixed)))
        return self.head(self.norm(residual, update))
