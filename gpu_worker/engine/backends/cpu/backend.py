"""The CPU backend. Activations are float32, and `csrc/kernels.h` describes the layouts."""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import Gate, instruction_sets
from gpu_worker.engine.backends.base import Attend, Forward, KVCache, Norm, Projection
from gpu_worker.engine.backends.cpu.amx import find_crossover_rows
from gpu_worker.engine.backends.cpu.launcher import Launcher, RecordedForward, layout_of
from gpu_worker.engine.backends.cpu.matrices import BLOCK, PackedMatrix, as_numpy
from gpu_worker.engine.backends.host_memory import Arena, lazy_zeros
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.request import Sampling


class CpuBackend:
    device = torch.device("cpu")
    page_size = BLOCK
    is_asynchronous = False

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str | None = None,
        weight_dtype: torch.dtype | None = None,
    ) -> None:
        available = instruction_sets()
        self.dtype = dtype
        self.weight_dtype = weight_dtype or dtype
        self.instruction_set = instruction_set or next(iter(available))
        self.kernels = available[self.instruction_set]
        self._launcher = Launcher(self.kernels)
        self._arena = Arena()

    def describe(self) -> str:
        rows = self._launcher.torch_min_rows
        return (
            f"device cpu ({torch.get_num_threads()} threads), backend cpu, "
            f"instruction set {self.instruction_set}"
        ) + (f", torch's matmuls from {rows} rows" if rows else "")

    def use_torch_where_faster(self, depth: int) -> None:
        """Time torch against the C++ kernels, to find how many rows a matmul needs to run in torch.

        `depth` is the number of input features to time. Only bfloat16 weights can run in torch.
        """
        if self.weight_dtype == torch.bfloat16:
            probe = self.matrix(torch.ones(2048, depth))
            self._launcher.torch_min_rows = find_crossover_rows(
                probe.multiply_with_torch, probe, depth
            )

    def matrix(self, weight: Tensor) -> PackedMatrix:
        return PackedMatrix(self._launcher, self._arena, weight, self.weight_dtype)

    def biased(self, weight: Tensor, bias: Tensor) -> Projection:
        return PackedMatrix(self._launcher, self._arena, weight, self.weight_dtype, bias=bias)

    def gated(self, gate: Tensor, up: Tensor, activation: Activation = "silu") -> Projection:
        alternating = torch.stack([w.unflatten(0, (-1, BLOCK)) for w in (gate, up)], dim=1)
        return PackedMatrix(
            self._launcher,
            self._arena,
            alternating.flatten(0, 2),
            self.weight_dtype,
            Gate[activation],
        )

    def norm(self, weight: Tensor, epsilon: float) -> Norm:
        scales = weight.to(torch.float32, copy=True).numpy()

        def add_and_normalize(residual: Tensor, update: Tensor | None) -> Tensor:
            addend = None if update is None else update.numpy()
            with self._launcher.launch(len(residual), len(scales), update) as (program, out):
                program.norm(residual.numpy(), addend, scales, epsilon, out.numpy())
            return out

        return add_and_normalize

    def grouped_norm(self, weight: Tensor, epsilon: float) -> Projection:
        scales = weight.to(torch.float32, copy=True).contiguous().numpy()

        def normalize_groups(x: Tensor) -> Tensor:
            with self._launcher.launch(len(x), x.shape[1], consumes=x) as (program, out):
                program.grouped_norm(x.numpy(), scales, epsilon, out.numpy())
            return out

        return normalize_groups

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        if not self._launcher.is_recording:
            return x[rows]
        with self._launcher.launch(len(rows), x.shape[1], consumes=x) as (program, out):
            program.select(x.numpy(), out.numpy())
        return out

    def allocate_cache(self, spec: ModelSpec, num_pages: int) -> KVCache:
        return CpuKVCache(self._launcher, spec, num_pages, self.dtype)

    def record(self, forward: Forward) -> Forward:
        return RecordedForward(self._launcher, forward)

    def sample(self, logits: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
        table = [
            (0 if s.is_greedy else s.temperature, min(s.top_k, 2**24), s.top_p, s.min_p, draw)
            for s, draw in zip(settings, draws, strict=True)
        ]
        tokens = np.empty(len(table), np.int64)
        self.kernels.sample(logits.numpy(), np.array(table, np.float32).reshape(-1, 5), tokens)
        return torch.from_numpy(tokens)


def fastest_16_bit_dtype() -> torch.dtype:
    """Return the 16-bit weight dtype that this CPU multiplies fastest."""
    return torch.int16 if next(iter(instruction_sets().values())).prefers_int16 else torch.bfloat16


class CpuKVCache:
    def __init__(
        self, launcher: Launcher, spec: ModelSpec, num_pages: int, dtype: torch.dtype
    ) -> None:
        shape = (spec.num_layers, num_pages, spec.num_kv_heads, 2 * spec.head_dim * BLOCK)
        self._launcher = launcher
        self._layers = list(as_numpy(lazy_zeros(shape, dtype)))
        self._width = spec.num_heads * spec.head_dim

    def attention(self, batch: StepInput) -> Attend:
        layout = None if self._launcher.is_recording else layout_of(batch)

        def attend(layer: int, qkv: Tensor, rotary: Tensor, window: int = 0) -> Tensor:
            pages = self._layers[layer]
            with self._launcher.launch(len(qkv), self._width, qkv, layout) as (program, out):
                program.attention(qkv.numpy(), rotary.numpy(), pages, out.numpy(), window)
            return out

        return attend
