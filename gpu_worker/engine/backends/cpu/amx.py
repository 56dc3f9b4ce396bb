"""Hands large products to torch on CPUs with AMX, where its products may be faster than ours.

The weights are stored once, for our kernels, and laid out for torch at each call. That pays only
from some number of rows, which is measured at start.
"""

from collections.abc import Callable
from timeit import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.reference import ACTIVATIONS

TRIED_ROWS = (32, 64, 128, 256, 512)
PANELS_AT_ONCE = 128


def multiply_with_torch(x: Tensor, panels: Tensor, gate: str = "none") -> Tensor:
    """`panels` is [panel, depth / 2, column, 2] in bfloat16. Padding columns are in the result."""
    x, pairs = x.bfloat16(), panels.view(torch.int32).squeeze(-1)
    weights = (part.transpose(1, 2).contiguous() for part in pairs.split(PANELS_AT_ONCE))
    out = torch.cat([F.linear(x, w.flatten(0, 1).view(torch.bfloat16)) for w in weights], 1).float()
    if gate != "none":
        gates, ups = out.unflatten(1, (-1, 2, panels.shape[2])).unbind(2)
        out = (ACTIVATIONS[gate](gates) * ups).flatten(1)
    return out


def fewest_rows_won(
    challenger: Callable[[Tensor], Tensor], holder: Callable[[Tensor], Tensor], depth: int
) -> int | None:
    """From how many rows the challenger is clearly the faster, if it ever is."""

    def seconds(product: Callable[[Tensor], Tensor], rows: int) -> float:
        x = torch.ones(rows, depth)
        return min(repeat(lambda: product(x), repeat=3, number=1))

    return next((n for n in TRIED_ROWS if seconds(challenger, n) < 0.8 * seconds(holder, n)), None)
