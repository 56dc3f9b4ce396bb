"""An engine that stays one step ahead of its device, so that Python's work overlaps the device's.

    device   | forward n | sample n | forward n+1               | sample n+1 | forward n+2
    host       queue forward n+1,     read n, queue sample n+1,
               wait for n             schedule n+2

Step n+1 is scheduled before the host knows the tokens of step n, so those tokens are copied into
its input on the device. If a sequence samples an end token at step n, step n+1 still computes one
more token for it, which is dropped.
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
        """Start a new step, and return the outputs of the previous step."""
        previous, self._in_flight = self._in_flight, None
        self._admit_compiled()
        if not (chunks := self.scheduler.schedule()):
            return self._collect(previous) if previous else []
        step_input = StepInput.of(chunks, self.model.backend.device)
        if previous:
            _fill_pending(step_input, chunks, previous)
        logits = self.runner.forward(step_input)
        # Collect the previous step's tokens before sampling, since penalties and grammars depend on
        # those tokens.
        outputs = self._collect(previous) if previous else []
        self._in_flight = SamplerOutput(self.runner, logits, chunks)
        return outputs


def _fill_pending(step_input: StepInput, chunks: list[Chunk], previous: SamplerOutput) -> None:
    """Copy the tokens that the previous step sampled into this step's input, on the device."""
    row_of = {sequence: row for row, sequence in enumerate(previous.sequences)}
    moves, end = [], 0
    for chunk in chunks:
        end += chunk.size
        if chunk.ends_pending:
            moves.append((row_of[chunk.sequence], end - 1))
    if moves:
        sources, targets = upload(np.array(moves), previous.tokens.device).unbind(1)
        step_input.token_ids[targets] = previous.tokens[sources].int()
