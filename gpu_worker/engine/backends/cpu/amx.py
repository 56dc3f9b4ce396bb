"""Runs large matmuls in torch on CPUs with AMX, where torch may beat Headrace's kernels.

The weights are stored once, in the kernels' layout, and are rearranged for torch at each call. That
cost pays off only above some number of rows, which is measured at start-up.
"""

from collections.abc import Callable
from timeit import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.reference import ACTIVATIONS

CANDIDATE_ROWS = (32, 64, 128, 256, 512)
PANELS_PER_CALL = 128


def multiply_with_torch(x: Tensor, panels: Tensor, gate: str = "none") -> Tensor:
    """Multiply `x` by packed bfloat16 weights. The result includes the weights' padding columns.

    `panels` is [panel, input features / 2, column, 2], where a panel is a block of columns (output
    features). If `gate` names an activation, gate and up panels alternate, and the result is
    `activation(gate) * up`.
    """
    x, pairs = x.bfloat16(), panels.view(torch.int32).squeeze(-1)
    weights = (part.transpose(1, 2).contiguous() for part in pairs.split(PANELS_PER_CALL))
    out = torch.cat([F.linear(x, w.flatten(0, 1).view(torch.bfloat16)) for w in weights], 1).float()
    if gate != "none":
        gates, ups = out.unflatten(1, (-1, 2, panels.shape[2])).unbind(2)
        out = (ACTIVATIONS[gate](gates) * ups).flatten(1)
    return out


def find_crossover_rows(
    candidate: Callable[[Tensor], Tensor], baseline: Callable[[Tensor], Tensor], depth: int
) -> int | None:
    """Return the fewest input rows at which `candidate` takes under 80% of `baseline`'s time.

    Only the counts in CANDIDATE_ROWS are tried. Return None if none of them qualifies.
    """

    def seconds(matmul: Callable[[Tensor], Tensor], rows: int) -> float:
        x = torch.ones(rows, depth)
        return min(repeat(lambda: matmul(x), repeat=3, number=1))

    return next(
        (n for n in CANDIDATE_ROWS if seconds(candidate, n) < 0.8 * seconds(baseline, n)), None
    )
