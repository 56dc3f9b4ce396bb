"""A matmul over int8 weights, which the kernel converts to the activations' dtype as it loads."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.reference import Int8Matrix

MIN_TILE_ROWS = 16  # `tl.dot` needs at least this many rows.


class FusedInt8Matrix(Int8Matrix):
    def __call__(self, x: Tensor) -> Tensor:
        (rows, depth), width = x.shape, len(self.values)
        out = x.new_empty(rows, width)
        # With few rows the matmul is bound by memory, and narrow tiles let more programs load at
        # once.
        height, columns, step = (
            (MIN_TILE_ROWS, 32, 256) if rows <= 2 * MIN_TILE_ROWS else (64, 128, 64)
        )
        grid = (triton.cdiv(rows, height), triton.cdiv(width, columns))
        _multiply_int8[grid](
            x, self.values, self.scales, out, rows, width, depth, height, columns, step
        )
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_int8(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    columns = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for first in range(0, DEPTH, STEP):
        depths = first + tl.arange(0, STEP)
        across, down = depths[None, :], depths[:, None]
        left = tl.load(x + rows * DEPTH + across, (rows < num_rows) & (across < DEPTH), other=0)
        right = tl.load(
            values + columns * DEPTH + down, (columns < WIDTH) & (down < DEPTH), other=0
        )
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
    sums *= tl.load(scales + columns, columns < WIDTH)
    tl.store(out + rows * WIDTH + columns, sums, (rows < num_rows) & (columns < WIDTH))
