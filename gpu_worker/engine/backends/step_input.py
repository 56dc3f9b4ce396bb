"""The input of one step (forward pass). Sequences are concatenated, not padded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Int32s = NDArray[np.int32]


class ImageRows(NamedTuple):
    """What a step's images put in place of their tokens. The tensors are on the host."""

    rows: Int32s
    # The shape is [row, depth, feature]. Depth 0 replaces a row's embedding. Some models add
    # further features after their first layers.
    features: Tensor


@dataclass(frozen=True, slots=True)
class StepInput:
    """A step as plain arrays on the host, which can be sent to other ranks. Each token is a row."""

    # A negative id, ~n, stands for the nth token that the previous step is still sampling.
    token_ids: Int32s
    # This holds the first row of each sequence, followed by the total number of rows.
    query_starts: Int32s
    # This holds the length of each sequence, including this step's tokens.
    context_lengths: Int32s
    # For each group of layers, this holds the sequences' page tables, end to end. An entry that is
    # past a sequence's end, or behind the group's window, names a page that is not the sequence's.
    page_tables: Int32s
    # This holds the first entry of each sequence's table, followed by the total number of entries.
    table_starts: Int32s
    # Logits are computed only for these rows.
    sampled_rows: Int32s
    # For a model with recurrent states, this holds each sequence's slot. Before the step, each
    # slot in `state_copies` is filled from the slot that it maps to, or with zeros from -1.
    state_slots: Int32s = field(default_factory=lambda: np.zeros(0, np.int32))
    state_copies: Mapping[int, int] = field(default_factory=dict)
    images: ImageRows | None = None
    # If a model reads each image as a whole, this holds how many later rows each row sees.
    lookahead: Int32s | None = None
    # If images have moved them from the tokens' positions, these are RoPE's, as [axis, row].
    rope_positions: Int32s | None = None

    @classmethod
    def of(
        cls,
        token_ids: ArrayLike,
        query_lengths: ArrayLike,
        context_lengths: ArrayLike,
        page_tables: ArrayLike,
        sampled_rows: ArrayLike = (),
    ) -> Self:
        """Make a step from tables of equal length, whose shape is [sequence, group, page]."""
        sequences, groups, width = np.shape(page_tables)
        tables = np.swapaxes(page_tables, 0, 1).reshape(groups, -1)
        starts, table_starts = starts_of(query_lengths), np.arange(sequences + 1) * width
        arrays = token_ids, starts, context_lengths, tables, table_starts, sampled_rows
        ids, starts, lengths, tables, table_starts, sampled = (
            np.ascontiguousarray(array, np.int32) for array in arrays
        )
        slots = np.arange(sequences, dtype=np.int32)
        return cls(ids, starts, lengths, tables, table_starts, sampled, slots)

    @property
    def longest_table(self) -> int:
        return int((self.table_starts[1:] - self.table_starts[:-1]).max())

    @property
    def query_lengths(self) -> Int32s:
        return self.query_starts[1:] - self.query_starts[:-1]

    @property
    def num_decodes(self) -> int:
        """Count the leading sequences that have one row each. The scheduler puts decodes first."""
        longer = np.flatnonzero(self.query_lengths > 1)
        return int(longer[0]) if len(longer) else len(self.context_lengths)

    def locate_rows(self) -> tuple[Int32s, Int32s]:
        """Return each row's sequence, and its position in that sequence."""
        lengths = self.query_lengths
        sequences = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        offsets = self.context_lengths - self.query_starts[1:]
        return sequences, np.arange(len(sequences), dtype=np.int32) + offsets[sequences]


def starts_of(lengths: ArrayLike) -> Int32s:
    """Return where each of some runs begins if they lie end to end, followed by their total."""
    lengths = np.asarray(lengths)
    lengths.cumsum(out=(starts := np.zeros(len(lengths) + 1, np.int32))[1:])
    return starts
