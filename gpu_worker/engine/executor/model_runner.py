"""The model runner, which owns the KV cache and turns a step's input into logits and tokens."""

from torch import Tensor

from gpu_worker.engine.backends.base import Forward
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.executor.cuda_graphs import DecodeGraphs
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.sampling.sampler import sample


class ModelRunner:
    def __init__(self, model: Decoder, num_pages: int, graph_batch_size: int = 0) -> None:
        """Allocate the cache, and capture CUDA graphs up to `graph_batch_size` (0 for none)."""
        self.model = model
        self._cache = model.backend.allocate_cache(model.spec, num_pages + bool(graph_batch_size))
        self._forward: Forward = self._compute
        if model.can_be_recorded:
            self._forward = model.backend.record(self._compute)
        self.graphs = None
        if graph_batch_size:
            self.graphs = DecodeGraphs(
                model, self._cache, padding_page=num_pages, max_batch_size=graph_batch_size
            )

    def forward(self, step_input: StepInput) -> Tensor:
        """Return float32 logits for the step's `sampled_rows`. The next call may overwrite them."""
        if self.graphs and self.graphs.covers(step_input):
            return self.graphs.run(step_input)
        return self._forward(step_input).float()

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        return sample(logits, sequences, self.model.backend.sample)

    def _compute(self, step_input: StepInput) -> Tensor:
        return self.model.forward(step_input, self._cache.attention(step_input))
