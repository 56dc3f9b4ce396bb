"""An engine that stays one step ahead of its device, so that the device never waits for Python.

    device   | forward n | sample n | forward n+1               | sample n+1 | forward n+2
    host       queue forward n+1,     read n, queue sample n+1,
               wait for n             schedule n+2

Step n+1 is planned before the tokens of step n are known, and takes them from the device's memory.
A sequence that stops at step n has one more token computed, which is dropped.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.batch import Batch
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.request import Output
from gpu_worker.engine.sequence import Chunk, sampling
from gpu_worker.engine.transfer import Download, upload


@dataclass(frozen=True, slots=True)
class StepInFlight:
    chunks: list[Chunk]
    tokens: Tensor
    download: Download

    def fill_pending(self, batch: Batch, chunks: list[Chunk]) -> None:
        """Put this step's tokens into the next step's batch."""
        source_of = {sequence: row for row, sequence in enumerate(sampling(self.chunks))}
        moves, end = [], 0
        for chunk in chunks:
            end += chunk.size
            if chunk.ends_pending:
                moves.append((source_of[chunk.sequence], end - 1))
        if moves:
            sources, targets = upload(np.array(moves), self.tokens.device).unbind(1)
            batch.token_ids[targets] = self.tokens[sources].int()


class OverlappedEngine(Engine):
    _in_flight: StepInFlight | None = None

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Start a step, and return the tokens of the one before."""
        earlier, self._in_flight = self._in_flight, None
        if not (chunks := self.scheduler.schedule()):
            return self._collect(earlier)
        batch = Batch.of(chunks, self.model.backend.device)
        if earlier:
            earlier.fill_pending(batch, chunks)
        logits = self.runner.forward(batch)
        outputs = self._collect(earlier)  # before sampling, whose penalties count these tokens
        tokens = self.runner.sample(logits, sampling(chunks))
        self._in_flight = StepInFlight(chunks, tokens, Download(tokens))
        return outputs

    def _collect(self, step: StepInFlight | None) -> list[Output]:
        return self.scheduler.update(step.chunks, step.download.wait()) if step else []
