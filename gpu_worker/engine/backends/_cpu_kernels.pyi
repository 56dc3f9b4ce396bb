from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]

class Layout:
    def __init__(
        self, query_starts: _Indices, context_lengths: _Indices, page_tables: _Indices
    ) -> None: ...

class Kernels:
    def linear(self, x: _Floats, panels: NDArray[Any], out: _Floats, gated: bool) -> None: ...
    def attention(
        self, qkv: _Floats, rotary: _Floats, cache: NDArray[Any], layout: Layout, out: _Floats
    ) -> None: ...
    def norm(
        self,
        residual: _Floats,
        update: _Floats | None,
        weight: _Floats,
        epsilon: float,
        out: _Floats,
    ) -> None: ...

def instruction_sets() -> dict[str, Kernels]: ...
