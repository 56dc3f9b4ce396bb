"""Runs the C++ CPU kernels one at a time, or records a whole forward pass as one program.

A recorded step is a single call from Python, on reused buffers. A recording is the CPU's
counterpart of a CUDA graph, except that it also serves any smaller step.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import Kernels, Layout, Program, rest_threads
from gpu_worker.engine.backends.base import Forward
from gpu_worker.engine.backends.host_memory import lazy_zeros
from gpu_worker.engine.backends.step_input import Int32s, StepInput

# A recording has buffers for at least this many rows (tokens). Their memory is allocated lazily.
MIN_RECORDED_ROWS = 128


def layout_of(step: StepInput, lookahead: Int32s | None = None) -> Layout:
    return Layout(
        step.query_starts,
        step.context_lengths,
        step.page_tables,
        step.table_starts,
        step.sampled_rows,
        lookahead,
    )


class Launcher:
    def __init__(self, kernels: Kernels) -> None:
        # Matmuls with at least this many rows run in torch, which can be faster on CPUs with AMX.
        # None means that the C++ kernels run all matmuls.
        self.torch_min_rows: int | None = None
        self.kernels = kernels
        self._recording: Program | None = None
        self._kept_threads = 0
        self._free_buffers: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def prefers_torch(self, rows: int) -> bool:
        min_rows = self.torch_min_rows
        return min_rows is not None and rows >= min_rows and not self.is_recording

    @contextmanager
    def launch(
        self, rows: int, width: int, consumes: Tensor | None = None, layout: Layout | None = None
    ) -> Iterator[tuple[Program, Tensor]]:
        """Yield a program to add one kernel to, and the tensor for that kernel's output.

        Outside a recording, the kernel runs when the block exits. While recording, the buffer of
        the input `consumes` is reused for later outputs, so the caller must not read it again.
        """
        if self._recording is None:
            yield (program := Program(self.kernels)), torch.empty(rows, width)
            program.run(rows, layout, threads := self._kept_threads or torch.get_num_threads())
            if not self._kept_threads:
                # The kernels' threads sleep at once, since torch's probably need their cores next.
                rest_threads(threads)
            return
        free = self._free_buffers[rows, width]
        yield self._recording, free.pop() if free else lazy_zeros((rows, width), torch.float32)
        if consumes is not None:
            self._free_buffers[consumes.shape].append(consumes)

    @contextmanager
    def keeping_cores(self) -> Iterator[None]:
        """Limit torch to the calling thread, so that the kernels' threads need never sleep."""
        threads = self._kept_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            self._kept_threads = 0

    @contextmanager
    def recording(self) -> Iterator[Program]:
        self._recording = Program(self.kernels)
        try:
            yield self._recording
        finally:
            self._recording = None
            self._free_buffers.clear()


class RecordedForward:
    def __init__(self, launcher: Launcher, forward: Forward) -> None:
        self._launcher = launcher
        self._forward = forward
        self._max_rows = self._max_sampled = 0

    def __call__(self, token_ids: Tensor, step: StepInput) -> Tensor:
        """Run one step and return its logits, in a buffer that the next call may overwrite."""
        rows, sampled = len(step.token_ids), len(step.sampled_rows)
        if step.images or self._launcher.prefers_torch(rows):
            return self._forward(token_ids, step)
        if rows > self._max_rows or sampled > self._max_sampled:
            self._max_rows = _grow_capacity(self._max_rows, rows)
            self._max_sampled = _grow_capacity(self._max_sampled, sampled)
            self._record(step)
        self._token_ids[:rows] = token_ids.numpy()
        self.program.run(rows, layout_of(step), torch.get_num_threads())
        return self._logits[:sampled]

    def _record(self, step: StepInput) -> None:
        self._token_ids = np.zeros(self._max_rows, np.int32)
        largest = replace(step, sampled_rows=np.zeros(self._max_sampled, np.int32))
        with self._launcher.recording() as self.program:
            self._logits = self._forward(torch.from_numpy(self._token_ids), largest)


def _grow_capacity(size: int, needed: int) -> int:
    return max(size, MIN_RECORDED_ROWS, 1 << (needed - 1).bit_length())
