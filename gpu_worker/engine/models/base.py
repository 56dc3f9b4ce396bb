"""What the executor needs of a model that generates text, whoever wrote its layers."""

from typing import Any, Protocol

from torch import Tensor

from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import DecoderSpec
from gpu_worker.engine.models.sharding import Shard
from gpu_worker.engine.options import Quantization


class Model(Protocol):
    backend: Backend
    max_context: int
    quantize: Quantization
    shard: Shard
    layout: CacheLayout
    page_bytes: int
    state_bytes: int  # This is the size of one sequence's recurrent states, or 0.
    implementation: str  # This says whose code runs the layers, for the start-up log.

    @property
    def spec(self) -> DecoderSpec: ...

    def allocate_cache(self, num_pages: int, num_states: int) -> Any:
        """Return the cache that `compute` takes."""

    def compute(self, token_ids: Tensor, step: StepInput, cache: Any) -> Tensor:
        """Run the model on a step's tokens, and return the logits of the sampled rows."""
