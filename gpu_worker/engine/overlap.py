"""An engine that stays one step ahead of its device, so that the device never waits for Python.

    device   | forward n | sample n | forward n+1               | sample n+1 | forward n+2
    host       queue forward n+1,     read n, queue sample n+1,
               wait for n             schedule n+2

Step n+1 is planned before the tokens of step n are known, and takes them from the device's memory.
A sequence that stops at step n has one more token computed, which is dropped.
"""

import numpy as np
import torch

from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.sequence import Chunk
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.executor.sampler_output import SamplerOutput
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.request import Output


class OverlappedEngine(Engine):
    _in_flight: SamplerOutput | None = None

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Start a step, and return the tokens of the one before."""
        earlier, self._in_flight = self._in_flight, None
        self._admit_compiled()
        if not (chunks := self.scheduler.schedule()):
            return self._collect(earlier) if earlier else []
        batch = StepInput.of(chunks, self.model.backend.device)
        if earlier:
            _fill_pending(batch, chunks, earlier)
        logits = self.runner.forward(batch)
        # Before sampling, whose penalties and grammars count these tokens.
        outputs = self._collect(earlier) if earlier else []
        self._in_flight = SamplerOutput(self.runner, logits, chunks)
        return outputs


def _fill_pending(batch: StepInput, chunks: list[Chunk], earlier: SamplerOutput) -> None:
    """Put the earlier step's tokens into this step's batch."""
    source_of = {sequence: row for row, sequence in enumerate(earlier.sequences)}
    moves, end = [], 0
    for chunk in chunks:
        end += chunk.size
        if chunk.ends_pending:
            moves.append((source_of[chunk.sequence], end - 1))
    if moves:
        sources, targets = upload(np.array(moves), earlier.tokens.device).unbind(1)
        batch.token_ids[targets] = earlier.tokens[sources].int()
