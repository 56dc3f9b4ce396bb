"""Divides a step's attention into tasks for the Triton kernel. This runs on the host, in NumPy.

A task is some query rows (its members) and a range of keys that they all read from the same pages.

- A prefill is cut into tiles of rows. Each tile is a wide task.
- Decodes that begin with the same pages read those together, in wide tasks.
- The rest of each decode's keys is a narrow task, which has one member.

A decode's range that is long for the step is cut into pieces, so that a few long sequences fill the
GPU and hold up no others. A row that is in several tasks gets a partial result from each, and those
are merged.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_worker.engine.backends.base import GraphShape
from gpu_worker.engine.backends.step_input import StepInput

Ints = NDArray[np.integer[Any]]

# A task holds its first member, its number of members, the first entry of its page table, its first
# key, the key after its last, and which piece of its range it is.
TASK_FIELDS = 6
# A member holds its row, and the index of its first partial result, or -1 if it has none.
MEMBER_FIELDS = 2
# A merge holds a row, the index of its first partial result, and their number.
MERGE_FIELDS = 3
PIECE_MULTIPLE = 128  # This is also the fewest keys that are worth a piece.
MIN_SHARED_KEYS = 128


@dataclass(frozen=True)
class TaskPlanner:
    page_size: int
    tile_rows: int  # A wide task has at most this many members.
    # Ranges of keys are cut until there are about this many, which is enough to fill the GPU.
    enough_tasks: int

    def max_partials(self, decodes: int) -> int:
        return 2 * decodes + self.enough_tasks * min(decodes, self.tile_rows)

    def sizes(self, shape: GraphShape) -> dict[str, int]:
        """Return the sizes that the arrays of `plan` never exceed, for steps that fit a graph."""
        wide = shape.rows // self.tile_rows + min(shape.sequences, shape.rows // 2)
        return {
            "wide": 1 + TASK_FIELDS * (wide + self.enough_tasks) * (shape.rows > 1),
            "narrow": 1 + TASK_FIELDS * (shape.sequences + self.enough_tasks),
            "members": MEMBER_FIELDS * (shape.rows + shape.sequences),
            "merges": 1 + MERGE_FIELDS * shape.sequences,
        }

    def plan(self, step: StepInput, window: int, num_sequences: int) -> dict[str, Ints]:
        """Plan the step's first `num_sequences`. Each list of tasks begins with its length."""
        rows, decodes = len(step.token_ids), step.num_decodes
        ends: Ints = step.context_lengths[:decodes]
        tables = step.table_starts[:decodes]
        if window:
            starts, sharers, tile_sizes = np.maximum(ends - window, 0), ends[:0], ends[:0]
        else:
            starts, sharers, tile_sizes = self._find_shared(step.page_tables[0], tables, ends)
        tiles = tile_sizes.cumsum() - tile_sizes
        leaders = sharers[tiles]
        keys = int((ends - starts).sum() + starts[leaders].sum())
        piece = PIECE_MULTIPLE * (keys // (self.enough_tasks * PIECE_MULTIPLE) + 1)

        narrow, own_pieces = _cut(_tasks(np.arange(decodes), 1, tables, starts, ends), piece)
        wide = self._prefill_tasks(step, window, decodes, num_sequences)
        # A row's partial results are those of its own keys, and then those of its shared prefix.
        partials = own_pieces if window else own_pieces - (-starts // piece)
        partials = partials * (partials > 1)
        firsts = partials.cumsum() - partials
        merged = np.flatnonzero(partials)
        members = np.full((rows + len(sharers), MEMBER_FIELDS), -1, np.int32)
        members[:rows, 0], members[merged, 1] = np.arange(rows), firsts[merged]
        if len(sharers):
            shared = _tasks(rows + tiles, tile_sizes, tables[leaders], 0, starts[leaders])
            wide = np.concatenate([wide, _cut(shared, piece)[0]])
            members[rows:, 0], members[rows:, 1] = sharers, (firsts + own_pieces)[sharers]
        return {
            "wide": _longest_first(wide),
            "narrow": _longest_first(narrow),
            "members": members,
            "merges": _counted(np.column_stack([merged, firsts[merged], partials[merged]])),
        }

    def _prefill_tasks(self, step: StepInput, window: int, first: int, end: int) -> Ints:
        if first >= end:
            return np.zeros((0, TASK_FIELDS), np.int32)
        starts, ends = step.query_starts[first:end], step.query_starts[first + 1 : end + 1]
        owners, index = _spread(-((starts - ends) // self.tile_rows))
        rows = starts[owners] + index * self.tile_rows
        sizes = np.minimum(ends[owners] - rows, self.tile_rows)
        positions = rows + (step.context_lengths[first:end] - ends)[owners]
        first_keys = np.maximum(positions + 1 - window, 0) if window else 0
        ahead = 0 if step.lookahead is None else step.lookahead[rows + sizes - 1]
        tables = step.table_starts[first + owners]
        return _tasks(rows, sizes, tables, first_keys, positions + sizes + ahead)

    def _find_shared(self, pages: Ints, tables: Ints, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        """Group decodes that begin with the same pages into tiles. `tables` points into `pages`.

        Return how many keys each decode shares with its tile, the decodes in tiles, in order, and
        the size of each tile.
        """
        shared, none = np.zeros_like(lengths), lengths[:0]
        # The page that a decode writes to is its own.
        whole, needed = (lengths - 1) // self.page_size, -(-MIN_SHARED_KEYS // self.page_size)
        if len(rows := np.flatnonzero(whole >= needed)) < 2:
            return shared, none, none
        marks = pages[tables[rows] + needed - 1]
        ranked = np.sort(marks)
        if not len(repeated := ranked[1:][ranked[1:] == ranked[:-1]]):
            return shared, none, none
        rows = rows[np.isin(marks, repeated)]
        order, common = _sort_by_prefix(pages, tables[rows], whole[rows])
        rows = rows[order]
        tiles = self._cut_into_tiles(common.tolist(), needed)
        if not tiles:
            return shared, none, none
        sharers = np.concatenate([rows[first:end] for first, end, _ in tiles])
        sizes = np.array([end - first for first, end, _ in tiles])
        shared[sharers] = np.repeat([count * self.page_size for *_, count in tiles], sizes)
        return shared, sharers, sizes

    def _cut_into_tiles(self, common: list[int], needed: int) -> list[tuple[int, int, int]]:
        """Return each tile's range of sorted decodes, and the pages that all of them share.

        `common` has the pages that each decode shares with the next. A tile ends where one more
        member would shorten its prefix by more than that member saves, or where that member has a
        much longer prefix to share with the decode after it.
        """
        tiles, first, pages = [], 0, 0
        for index, (shared, ahead) in enumerate(pairwise([*common, 0, 0])):
            size = index + 1 - first
            lowest = min(pages, shared) if size > 1 else shared
            saves = lowest >= needed and lowest * size > pages * (size - 1) and ahead <= 2 * lowest
            if size < self.tile_rows and saves:
                pages = lowest
                continue
            if size > 1:
                tiles.append((first, index + 1, pages))
            first, pages = index + 1, 0
        return tiles


def _sort_by_prefix(values: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Order runs of values so that those with a common prefix are adjacent.

    Return the order, and the length of the prefix that each run then shares with the next.
    """
    data, bounds = values.tobytes(), np.array([starts, starts + lengths]) * values.itemsize
    runs = [data[start:end] for start, end in zip(*bounds.tolist(), strict=True)]
    order = np.array(sorted(range(len(runs)), key=runs.__getitem__))
    starts, shorter = starts[order], np.minimum(lengths[order[1:]], lengths[order[:-1]])
    pairs, index = _spread(shorter)
    is_same = values[starts[:-1][pairs] + index] == values[starts[1:][pairs] + index]
    limits = np.where(is_same, shorter[pairs], index)
    return order, np.minimum.reduceat(limits, shorter.cumsum() - shorter)


def _tasks(first_members: Ints, *fields: Ints | int) -> Ints:
    tasks = np.zeros((len(first_members), TASK_FIELDS), np.int32)
    for column, values in enumerate((first_members, *fields)):
        tasks[:, column] = values
    return tasks


def _cut(tasks: Ints, piece: int) -> tuple[Ints, Ints]:
    """Cut each task's keys into pieces. Return the new tasks, and how many each has become."""
    pieces = -((tasks[:, 3] - tasks[:, 4]) // piece)
    if pieces.max(initial=1) > 1:
        owners, index = _spread(pieces)
        tasks = tasks[owners]
        tasks[:, 3] += index * piece
        tasks[:, 4], tasks[:, 5] = np.minimum(tasks[:, 4], tasks[:, 3] + piece), index
    return tasks, pieces


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """Return the owner of each of `counts.sum()` items, and its index among its owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _longest_first(tasks: Ints) -> Ints:
    """Order the tasks so that no long one is left to finish alone."""
    return _counted(tasks.take((tasks[:, 3] - tasks[:, 4]).argsort(), axis=0))


def _counted(records: Ints) -> Ints:
    return np.concatenate([[len(records)], records.reshape(-1)], dtype=np.int32)
