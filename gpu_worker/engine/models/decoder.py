"""The transformer decoder that all families of text generation models share, on any backend."""

from functools import partial

from torch import Tensor

from gpu_worker.engine.backends.base import Attend, Backend, KVCache, Scoring, page_bytes
from gpu_worker.engine.backends.step_input import ImageRows, StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.models.layers import LayerLoader
from gpu_worker.engine.models.sharding import WHOLE_MODEL, Shard
from gpu_worker.engine.models.weights import Weights
from gpu_worker.engine.options import Quantization


class Decoder:
    state_bytes = 0
    implementation = "Headrace's own decoder"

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
        self.norm = loader.final_norm()
        self._residual_scale = loader.residual_scale
        self.layout = CacheLayout.of(spec, max_context)
        self.page_bytes = page_bytes(backend, shard.local_spec(spec), self.layout)

    def allocate_cache(self, num_pages: int, num_states: int = 0) -> KVCache:
        return self.backend.allocate_cache(self.shard.local_spec(self.spec), self.layout, num_pages)

    def compute(self, token_ids: Tensor, step: StepInput, cache: KVCache) -> Tensor:
        sampled_rows, attend = upload(step.sampled_rows, token_ids.device), cache.attention(step)
        if step.lookahead is not None:
            attend = partial(attend, scoring=Scoring(looks_ahead=True))
        return self.head(self.hidden_states(token_ids, sampled_rows, attend, step.images))

    def hidden_states(
        self,
        token_ids: Tensor,
        sampled_rows: Tensor,
        attend: Attend,
        images: ImageRows | None = None,
    ) -> Tensor:
        """Return the input of the output head, for the sampled rows."""
        residual, update = self.embedding.rows(token_ids), None
        if images:
            features = images.features[:, 0].float() * self._residual_scale
            residual[upload(images.rows, residual.device)] = features.to(residual)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            attended = attend(index, qkv, layer.rotary)
            if layer is self.layers[-1]:
                # All keys and values are cached by now, so keep only the rows that need logits.
                attended = self.backend.select(attended, sampled_rows)
                residual = self.backend.select(residual, sampled_rows)
            update = layer.mlp(layer.mlp_norm(residual, layer.attention_out(attended)))
        return self.norm(residual, update)
