"""The transformer decoder that all text generation models share, on any backend."""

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
        """Return whether the forward pass can be captured once and replayed.

        A mixture of experts cannot be captured, since the tokens decide which experts run.
        """
        return self.spec.experts is None

    def forward(self, step_input: StepInput, attend: Attend) -> Tensor:
        """Run the model on a step's tokens, and return the logits of the step's `sampled_rows`."""
        residual, update = self.embedding.rows(step_input.token_ids), None
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            attended = attend(index, qkv, layer.rotary, layer.window)
            if layer is self.layers[-1]:
                # All keys and values are cached by now, so keep only the rows that need logits.
                attended = self.backend.select(attended, step_input.sampled_rows)
                residual = self.backend.select(residual, step_input.sampled_rows)
            update = layer.mlp(layer.mlp_norm(residual, layer.attention_out(attended)))
        return self.head(self.norm(residual, update))
