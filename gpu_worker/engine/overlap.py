"""An engine that stays one step ahead of its device, so that Python's work overlaps the device's.

    device   | forward n | sample n | forward n+1               | sample n+1 | forward n+2
    host       queue forward n+1,     read n, queue sample n+1,
               wait for n             schedule n+2

Step n+1 is scheduled before the host knows the tokens of step n, so those tokens are copied into
its input on the device. If a sequence samples an end token at step n, step n+1 still computes one
more token for it, which is dropped.
"""

from itertools import count

import torch

from gpu_worker.engine.engine import Engine
from gpu_worker.engine.executor.sampler_output import SamplerOutput
from gpu_worker.engine.request import Output


class OverlappedEngine(Engine):
    _in_flight: SamplerOutput | None = None

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Start a new step, and return the outputs of the previous step."""
        previous, self._in_flight = self._in_flight, None
        self._admit_prepared()
        if not (chunks := self.scheduler.schedule()):
            return self._collect(previous) if previous else []
        rows = dict(zip(previous.sequences, count())) if previous else {}
        step_input = self._build_step(chunks, rows)
        logits = self.runner.forward(step_input, previous.tokens if previous else None)
        # Collect the previous step's tokens before sampling, since penalties and grammars depend on
        # those tokens.
        outputs = self._collect(previous) if previous else []
        self._in_flight = SamplerOutput(self.runner, logits, chunks)
        return outputs
