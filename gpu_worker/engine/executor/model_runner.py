"""The model runner, which owns the KV cache and turns a step's input into logits and tokens."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.backends.base import CapturableCache, Forward
from gpu_worker.engine.backends.host_memory import zeros_on
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.states import NO_STATE
from gpu_worker.engine.executor.cuda_graphs import StepGraphs
from gpu_worker.engine.executor.step_builder import StepBuilder
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.models.base import Model
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.options import StepLimits
from gpu_worker.engine.sampling.sampler import Sampler


class ModelRunner:
    def __init__(
        self,
        model: Model,
        num_pages: int,
        limits: StepLimits,
        *,
        num_states: int = 0,
        graph_rows: int = 0,
        followers: Sequence[Connection] = (),
    ) -> None:
        """Allocate the cache, and capture CUDA graphs for steps of up to `graph_rows` tokens.

        With tensor parallelism, the first rank's runner sends each step to its `followers`.
        """
        self.model, backend, spec = model, model.backend, model.spec
        self.layout = model.layout
        self.builder = StepBuilder(limits.sequences, len(self.layout.windows), backend.page_size)
        counts = zeros_on(backend.device, (limits.sampled_rows, spec.vocab_size), torch.int32)
        self.sampler = Sampler(backend, counts)
        self._followers = followers
        self._cache = model.allocate_cache(num_pages, num_states)
        self._forward: Forward = self._compute
        self.graphs = None
        # Only the engine's own decoder is known to make the same calls in every step.
        if isinstance(model, Decoder):
            if model.shard.ranks == 1:
                # A recording on the CPU cannot pause for the ranks to add up their results.
                self._forward = backend.record(self._compute)
            if graph_rows and isinstance(self._cache, CapturableCache):
                self.graphs = StepGraphs(model, self._cache, limits, graph_rows)

    def forward(self, step: StepInput, in_flight: Tensor | None = None) -> Tensor:
        """Return float32 logits for the step's `sampled_rows`. The next call may overwrite them.

        `in_flight` holds the tokens that the previous step is sampling, if the step refers to them.
        """
        if self._followers:
            message = pickle.dumps(step)
            for follower in self._followers:
                follower.send_bytes(message)
        token_ids = self._token_ids(step, in_flight)
        if self.graphs and (logits := self.graphs.run(token_ids, step)) is not None:
            return logits.float()
        return self._forward(token_ids, step).float()

    def prefill_alone(self, tokens: list[int], sampled_rows: Sequence[int]) -> Tensor:
        """Run one text in the first pages of a cache that no sequence is using."""
        groups, pages = len(self.layout.windows), -(-len(tokens) // self.model.backend.page_size)
        tables = np.arange(groups * pages).reshape(1, groups, pages)
        step = StepInput.of(tokens, [len(tokens)], [len(tokens)], tables, sampled_rows)
        return self.forward(replace(step, state_copies={0: NO_STATE}))

    def _token_ids(self, step: StepInput, in_flight: Tensor | None) -> Tensor:
        token_ids = upload(step.token_ids, self.model.backend.device)
        if step.token_ids.min() < 0:
            if in_flight is not None:
                sampled = in_flight[(~token_ids).clamp_(min=0)]
                token_ids = torch.where(token_ids < 0, sampled.int(), token_ids)
            self.model.shard.broadcast(token_ids)
        return token_ids

    def _compute(self, token_ids: Tensor, step: StepInput) -> Tensor:
        return self.model.compute(token_ids, step, self._cache)
