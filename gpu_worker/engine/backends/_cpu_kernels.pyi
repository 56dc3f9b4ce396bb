from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]

COLUMN_LENGTH: int
MAX_INT16_WEIGHT: int

class Gate(Enum):
    none = 0
    silu = 1
    gelu = 2

class Format(Enum):
    float32 = 0
    bfloat16 = 1
    int16 = 2

class ValueType(Enum):
    int4 = 1
    int8 = 2
    fp8 = 3
    fp4 = 4

class Matrix:
    activation: Gate
    @staticmethod
    def quantized(
        words: _Indices,
        value_type: ValueType,
        group_scales: NDArray[Any],
        zeros: NDArray[np.int8] | None,
        group_size: int,
        order: _Indices | None,
        inputs: int,
        format: Format,
        scales: _Floats,
        width: int,
        gate: Gate,
        biases: _Floats | None,
    ) -> Matrix: ...
    def __init__(
        self,
        panels: NDArray[Any],
        scales: _Floats,
        width: int,
        gate: Gate,
        biases: _Floats | None = None,
    ) -> None: ...

class ExpertMatrices:
    def __init__(
        self,
        router: Matrix,
        gate_ups: list[Matrix],
        downs: list[Matrix],
        per_token: int,
        normalizes: bool,
    ) -> None: ...

class MatrixStack:
    def __init__(self, matrices: list[Matrix]) -> None: ...

class Layout:
    def __init__(
        self,
        query_starts: _Indices,
        context_lengths: _Indices,
        page_tables: _Indices,
        table_starts: _Indices,
        sampled_rows: _Indices,
        lookahead: _Indices | None = None,
    ) -> None: ...
    @property
    def visits(self) -> int: ...

class Kernels:
    @property
    def prefers_int16(self) -> bool: ...
    @property
    def multiplies_bytes(self) -> bool: ...
    def sample(
        self, logits: _Floats, settings: _Floats, tokens: NDArray[np.int64], threads: int = 1
    ) -> None: ...
    def fill_panels(
        self, matrix: Matrix, weights: NDArray[Any], first: int, threads: int
    ) -> None: ...
    def saturate(self, matrix: Matrix, rounds: int, threads: int) -> float: ...

class Program:
    def __init__(self, kernels: Kernels) -> None: ...
    def __len__(self) -> int: ...
    def lookup(self, matrix: Matrix, ids: _Indices, out: _Floats) -> None: ...
    def linear(self, matrix: Matrix, x: _Floats, out: _Floats) -> None: ...
    def experts(
        self, matrices: ExpertMatrices, x: _Floats, logits: _Floats, out: _Floats
    ) -> None: ...
    def stacked(
        self, stack: MatrixStack, x: _Floats, chosen: NDArray[np.int64], out: _Floats
    ) -> None: ...
    def gated_delta(
        self,
        x: _Floats,
        weights: _Floats,
        decays: _Floats,
        rates: _Floats,
        histories: _Floats,
        states: _Floats,
        query_starts: _Indices,
        slots: _Indices,
        out: _Floats,
    ) -> None: ...
    def norm(
        self,
        residual: _Floats,
        update: _Floats | None,
        weight: _Floats,
        epsilon: float,
        out: _Floats,
    ) -> None: ...
    def grouped_norm(self, x: _Floats, weight: _Floats, epsilon: float, out: _Floats) -> None: ...
    def attention(
        self,
        qkv: _Floats,
        rotary: _Floats | None,
        cache: NDArray[Any],
        out: _Floats,
        group: int = 0,
        window: int = 0,
        softcap: float = 0,
        sinks: _Floats | None = None,
    ) -> None: ...
    def select(self, x: _Floats, out: _Floats) -> None: ...
    def run(self, rows: int, layout: Layout | None, threads: int = 1) -> None: ...

def rest_threads(threads: int) -> None:
    """Make the helper threads sleep until their next work, without spinning first."""

def penalize(
    logits: _Floats, counts: _Indices, penalties: NDArray[np.float64], threads: int
) -> None: ...
def instruction_sets() -> dict[str, Kernels]: ...
