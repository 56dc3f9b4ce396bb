"""A model with its KV cache: turns a batch into logits, and logits into tokens."""

from torch import Tensor

from gpu_worker.engine.backends.base import Forward
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.executor.cuda_graphs import DecodeGraphs
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.sampling.sampler import sample


class ModelRunner:
    def __init__(self, model: Decoder, num_pages: int, graph_rows: int = 0) -> None:
        """Decode steps of up to `graph_rows` sequences are replayed from graphs."""
        self.model = model
        self._cache = model.backend.allocate_cache(model.spec, num_pages + bool(graph_rows))
        self._forward: Forward = self._compute
        if model.can_be_recorded:
            self._forward = model.backend.record(self._compute)
        self.graphs = None
        if graph_rows:
            self.graphs = DecodeGraphs(
                model, self._cache, spare_page=num_pages, max_rows=graph_rows
            )

    def forward(self, batch: StepInput) -> Tensor:
        """Float32 logits for `batch.sampled_rows`, which the next call may overwrite."""
        if self.graphs and self.graphs.covers(batch):
            return self.graphs.run(batch)
        return self._forward(batch).float()

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        return sample(logits, sequences, self.model.backend.choose)

    def _compute(self, batch: StepInput) -> Tensor:
        return self.model.forward(batch, self._cache.attention(batch))
