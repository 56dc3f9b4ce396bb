"""The CPU backend. Activations are float32, and `csrc/kernels.h` describes the layouts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends._cpu_kernels import (
    ExpertMatrices,
    Gate,
    MatrixStack,
    instruction_sets,
    penalize,
)
from gpu_worker.engine.backends.base import (
    KV_SCALE_BYTES,
    PLAIN,
    Attend,
    DeltaInput,
    DeltaStates,
    Forward,
    KVCache,
    Norm,
    Projection,
    Scoring,
    Stack,
)
from gpu_worker.engine.backends.cpu.amx import find_crossover_rows
from gpu_worker.engine.backends.cpu.launcher import Launcher, RecordedForward, layout_of
from gpu_worker.engine.backends.cpu.matrices import BLOCK, PackedMatrix, as_numpy
from gpu_worker.engine.backends.host_memory import Arena, lazy_zeros
from gpu_worker.engine.backends.quantization import Weight, to_dense
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import ExpertsSpec, Heads, HeadShape
from gpu_worker.engine.sampling.sampler import Filters, Penalties

# For shorter sequences, filling a cache costs more than the paged kernel saves over torch's.
MIN_UNMASKED_TOKENS = 256
# Up to this size, one thread passes over a tensor in about the time it takes to wake the others.
MAX_UNTHREADED_VALUES = 2**19


class CpuBackend:
    device = torch.device("cpu")
    activation_dtype = torch.float32
    page_size = BLOCK
    is_asynchronous = False

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str | None = None,
        weight_dtype: torch.dtype | None = None,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        available = instruction_sets()
        self.dtype = dtype
        self.weight_dtype = weight_dtype or dtype
        self.kv_dtype = kv_dtype or dtype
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

    def matrix(self, weight: Weight) -> PackedMatrix:
        return PackedMatrix(self._launcher, self._arena, weight, self.weight_dtype)

    def biased(
        self, weight: Weight, bias: Tensor, activation: Activation | None = None
    ) -> Projection:
        matrix = PackedMatrix(self._launcher, self._arena, weight, self.weight_dtype, bias=bias)
        matrix.native.activation = Gate[activation or "none"]
        return matrix

    def gated(self, gate_up: Weight, activation: Activation = "silu") -> PackedMatrix:
        gate = Gate[activation]
        return PackedMatrix(self._launcher, self._arena, gate_up, self.weight_dtype, gate)

    def experts(
        self,
        spec: ExpertsSpec,
        activation: Activation,
        router: Weight,
        gate_ups: Sequence[Weight],
        downs: Sequence[Weight],
    ) -> Projection:
        if self.dtype == torch.float32:
            # The int8 kernel rounds its inputs to 16 bits, which could change the chosen experts.
            router = to_dense(router)
        matrices = ExpertMatrices(
            self.matrix(router).native,
            [self.gated(gate_up, activation).native for gate_up in gate_ups],
            [self.matrix(down).native for down in downs],
            spec.per_token,
            spec.normalizes_router_weights,
        )

        def mix_experts(x: Tensor) -> Tensor:
            logits = np.empty((len(x), spec.count), np.float32)
            with self._launcher.launch(len(x), x.shape[1], consumes=x) as (program, out):
                program.experts(matrices, x.numpy(), logits, out.numpy())
            return out

        return mix_experts

    def stack(self, weights: Sequence[Weight]) -> Stack:
        stack, width = MatrixStack([self.matrix(each).native for each in weights]), len(weights[0])

        def multiply_chosen(x: Tensor, chosen: Tensor) -> Tensor:
            with self._launcher.launch(chosen.numel(), width) as (program, out):
                program.stacked(stack, x.numpy(), chosen.flatten().numpy(), out.numpy())
            return out

        return multiply_chosen

    def gated_delta(
        self, rows: DeltaInput, taps: Tensor, states: DeltaStates, step: StepInput
    ) -> Tensor:
        _, heads, _, value_dim = states.matrices.shape
        mixed, decays, rates, histories, matrices = (each.numpy() for each in (*rows, *states))
        with self._launcher.launch(len(mixed), heads * value_dim) as (program, out):
            program.gated_delta(
                mixed,
                taps.numpy(),
                decays,
                rates,
                histories,
                matrices,
                step.query_starts,
                step.state_slots,
                out.numpy(),
            )
        return out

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

    def attend_unmasked(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Use the paged kernel, with a cache that lasts for one call."""
        count, heads, length, width = query.shape
        if length < MIN_UNMASKED_TOKENS:
            return F.scaled_dot_product_attention(query, key, value, scale=scale)
        size, lengths = width + -width % BLOCK, [length] * count
        qkv = torch.empty(count, length, 3, heads, size)
        qkv[..., width:] = 0
        queries, keys, values = qkv[..., :width].permute(2, 0, 3, 1, 4)
        # The kernel divides each score by the root of `size`.
        torch.mul(query, scale * size**0.5, out=queries)
        keys.copy_(key)
        values.copy_(value)

        tables = np.arange(count * -(-length // BLOCK)).reshape(count, 1, -1)
        step = StepInput.of(np.zeros(count * length), lengths, lengths, tables)
        step = replace(step, lookahead=length - 1 - step.locate_rows()[1])
        shape, layout = HeadShape(heads, heads, size), CacheLayout.of_windows([0], length)
        attend = CpuKVCache(self._launcher, shape, layout, tables.size, self.dtype).attention(step)
        attended = attend(0, qkv.view(count * length, -1), None, Scoring(looks_ahead=True))
        return attended.view(count, length, heads, size)[..., :width].contiguous().transpose(1, 2)

    def allocate_cache(self, spec: Heads, layout: CacheLayout, num_pages: int) -> KVCache:
        return CpuKVCache(self._launcher, spec, layout, num_pages, self.kv_dtype)

    def between_light_operations(self, rows: int, width: int) -> AbstractContextManager[object]:
        is_small = rows * width <= MAX_UNTHREADED_VALUES and not self._launcher.prefers_torch(rows)
        return self._launcher.keeping_cores() if is_small else nullcontext()

    def record(self, forward: Forward) -> Forward:
        return RecordedForward(self._launcher, forward)

    def sample(self, logits: Tensor, filters: Filters) -> Tensor:
        tokens = np.empty(len(filters), np.int64)
        self.kernels.sample(logits.numpy(), filters, tokens, torch.get_num_threads())
        return torch.from_numpy(tokens)

    def penalize(self, logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
        penalize(logits.numpy(), counts.numpy(), penalties, torch.get_num_threads())


def fastest_16_bit_dtype() -> torch.dtype:
    """Return the 16-bit weight dtype that this CPU multiplies fastest."""
    return torch.int16 if next(iter(instruction_sets().values())).prefers_int16 else torch.bfloat16


class CpuKVCache:
    def __init__(
        self,
        launcher: Launcher,
        spec: Heads,
        layout: CacheLayout,
        num_pages: int,
        dtype: torch.dtype,
    ) -> None:
        head = spec.head_dim + (KV_SCALE_BYTES if dtype == torch.int8 else 0)
        shape = (layout.layers_per_page, num_pages, spec.num_kv_heads, 2 * head * BLOCK)
        self._launcher = launcher
        self._layout = layout
        self._layers = list(as_numpy(lazy_zeros(shape, dtype)))
        self._width = spec.num_heads * spec.head_dim

    def attention(self, step: StepInput) -> Attend:
        # A recorded program is given its step's layout each time that it runs.
        causal = None if self._launcher.is_recording else layout_of(step)
        ahead = causal if step.lookahead is None else layout_of(step, step.lookahead)

        def attend(
            layer: int, qkv: Tensor, rotary: Tensor | None, scoring: Scoring = PLAIN
        ) -> Tensor:
            group, index = self._layout.places[layer]
            pages, window = self._layers[index], self._layout.windows[group]
            angles, sinks = (None if t is None else t.numpy() for t in (rotary, scoring.sinks))
            layout = ahead if scoring.looks_ahead else causal
            with self._launcher.launch(len(qkv), self._width, qkv, layout) as (program, out):
                program.attention(
                    qkv.numpy(), angles, pages, out.numpy(), group, window, scoring.softcap, sinks
                )
            return out

        return attend
