from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]

COLUMN_LENGTH: int

class Gate(Enum):
    none = 0
    silu = 1
    gelu = 2

class Matrix:
    def __init__(
        self,
        panels: NDArray[Any],
        scales: _Floats,
        width: int,
        gate: Gate,
        biases: _Floats | None = None,
    ) -> None: ...

class Layout:
    def __init__(
        self,
        query_starts: _Indices,
        context_lengths: _Indices,
        page_tables: _Indices,
        sampled_rows: _Indices,
    ) -> None: ...
    @property
    def visits(self) -> int: ...

class Kernels:
    @property
    def prefers_int16(self) -> bool: ...
    def sample(self, logits: _Floats, settings: _Floats, tokens: NDArray[np.int64]) -> None: ...
    def saturate(self, like: Matrix, rounds: int) -> float: ...

class Program:
    def __init__(self, kernels: Kernels) -> None: ...
    def __len__(self) -> int: ...
    def lookup(self, matrix: Matrix, ids: _Indices, out: _Floats) -> None: ...
    def linear(self, matrix: Matrix, x: _Floats, out: _Floats) -> None: ...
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
        self, qkv: _Floats, rotary: _Floats, cache: NDArray[Any], out: _Floats, window: int = 0
    ) -> None: ...
    def select(self, x: _Floats, out: _Floats) -> None: ...
    def run(self, rows: int, layout: Layout | None) -> None: ...

def instruction_sets() -> dict[str, Kernels]: ...
