"""Runs kernels at once, or records a whole forward pass as one program.

A recorded step is a single call from Python, in a single parallel region, on buffers that are
reused. It is to the CPU what a CUDA graph is to a GPU, but one recording serves any smaller step.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import Kernels, Layout, Program
from gpu_worker.engine.backends.base import Forward
from gpu_worker.engine.backends.host_memory import lazy_zeros
from gpu_worker.engine.backends.step_input import StepInput

FEWEST_ROWS = 128  # of a recording. Rows that no step uses take no memory


def layout_of(batch: StepInput) -> Layout:
    tables = batch.query_starts, batch.context_lengths, batch.page_tables, batch.sampled_rows
    return Layout(*(table.numpy() for table in tables))


class Launcher:
    def __init__(self, kernels: Kernels) -> None:
        self.torch_from_rows: int | None = None  # see amx.py
        self._kernels = kernels
        self._recording: Program | None = None
        self._spare: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def prefers_torch(self, rows: int) -> bool:
        fewest = self.torch_from_rows
        return fewest is not None and rows >= fewest and not self.is_recording

    @contextmanager
    def launch(
        self, rows: int, width: int, consumes: Tensor | None = None, layout: Layout | None = None
    ) -> Iterator[tuple[Program, Tensor]]:
        """A program to add one kernel to, and its result. Nothing reads `consumes` after it."""
        if self._recording is None:
            yield (program := Program(self._kernels)), torch.empty(rows, width)
            program.run(rows, layout)
            return
        spare = self._spare[rows, width]
        yield self._recording, spare.pop() if spare else lazy_zeros((rows, width), torch.float32)
        if consumes is not None:
            self._spare[consumes.shape].append(consumes)

    @contextmanager
    def recording(self) -> Iterator[Program]:
        self._recording = Program(self._kernels)
        try:
            yield self._recording
        finally:
            self._recording = None
            self._spare.clear()


class Replay:
    def __init__(self, launcher: Launcher, forward: Forward) -> None:
        self._launcher = launcher
        self._forward = forward
        self._most_rows = self._most_sampled = 0

    def __call__(self, batch: StepInput) -> Tensor:
        """The logits, which the next call overwrites."""
        token_ids, sampled = batch.token_ids.numpy(), batch.sampled_rows.shape[0]
        if self._launcher.prefers_torch(len(token_ids)):
            return self._forward(batch)
        if len(token_ids) > self._most_rows or sampled > self._most_sampled:
            self._most_rows = _grown(self._most_rows, len(token_ids))
            self._most_sampled = _grown(self._most_sampled, sampled)
            self._record(batch)
        self._token_ids[: len(token_ids)] = token_ids
        self.program.run(len(token_ids), layout_of(batch))
        return self._logits[:sampled]

    def _record(self, batch: StepInput) -> None:
        largest = replace(
            batch,
            token_ids=torch.zeros(self._most_rows, dtype=torch.int32),
            sampled_rows=torch.zeros(self._most_sampled, dtype=torch.int32),
        )
        with self._launcher.recording() as self.program:
            self._token_ids, self._logits = largest.token_ids.numpy(), self._forward(largest)


def _grown(size: int, needed: int) -> int:
    return max(size, FEWEST_ROWS, 1 << (needed - 1).bit_length())
