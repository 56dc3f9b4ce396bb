"""Quantisation of weight matrices to int8, with one scale per row, shared by all backends."""

from collections.abc import Iterator

import torch
from torch import Tensor

SLICE_ROWS = 1024


def row_slices(weight: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Split a matrix into slices of rows, each paired with the index of its first row.

    Converting slice by slice avoids making a float32 copy of the whole matrix.
    """
    return ((first, weight[first:][:SLICE_ROWS]) for first in range(0, len(weight), SLICE_ROWS))


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 values, and the float32 scale of each row."""
    scales = (weight.abs().amax(1).float() / 127).clamp_(min=1e-30)
    values = torch.empty_like(weight, dtype=torch.int8)
    for first, part in row_slices(weight):
        rows = slice(first, first + len(part))
        values[rows] = (part / scales[rows].unsqueeze(1)).round_()
    return values, scales
