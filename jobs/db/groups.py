"""Splits rows into groups that are bounded in bytes as well as in number.

One row may hold a few bytes or many megabytes, so a limit on rows alone bounds neither a process's
memory nor a transaction's length. A group ends with the row that brings it to `GROUP_BYTES`.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from jobs.db.columns import JsonText, byte_length
from jobs.db.database import Database, Row
from jobs.model.limits import GROUP_BYTES

# A statement that scans more rows than this gets a deadline that is longer in proportion.
ROWS_PER_TIMEOUT = 50_000
# A reply is sent in pieces of this size, because each layer of the server copies what it is given.
PIECE_BYTES = 2**20

Item = TypeVar("Item")
_row_bytes = operator.itemgetter(-1)


class Group(NamedTuple):
    rows: list[Row]
    is_full: bool  # Only a full group may have more rows after it.


class GroupQuery:
    """A query that returns only the first group of its rows.

    `size` gives a row's size in bytes, and is added to each row as its last column. The query's
    order must come from an index, or the database would sort the large values.
    """

    def __init__(
        self, query: sa.Select[*tuple[Any, ...]], size: sa.ColumnElement[int], max_rows: int
    ) -> None:
        self._query = query.add_columns(size.label("row_bytes")).limit(max_rows)
        self._max_rows = max_rows

    def read(self, connection: sa.Connection, parameters: Mapping[str, Any] | None = None) -> Group:
        # SQLite reads a row only when it is fetched, but PostgreSQL sends its whole result at once.
        query = self._query if connection.dialect.name == "sqlite" else self._cut_by_server
        with connection.execute(query, parameters) as result:
            rows = next(split_by_bytes(result, _row_bytes), [])
        return Group(rows, len(rows) == self._max_rows or sum(map(_row_bytes, rows)) >= GROUP_BYTES)

    @functools.cached_property
    def _cut_by_server(self) -> sa.Select[*tuple[Any, ...]]:
        # PostgreSQL passes a large value on by reference, so it never reads those that are cut.
        rows = self._query.subquery()
        total = sa.func.sum(rows.c.row_bytes).over(rows=(None, 0))
        *columns, bytes_before = sa.select(rows, total - rows.c.row_bytes).subquery().c
        return sa.select(*columns).where(bytes_before < GROUP_BYTES)


def read_in_groups(
    database: Database,
    columns: Sequence[sa.ColumnElement[Any]],
    where: sa.ColumnElement[bool],
    size: sa.ColumnElement[int],
    max_rows: int,
    *,
    after: object = None,
    descending: bool = False,
    timeout: float | None = None,
) -> Iterator[list[Row]]:
    """Yield the rows of one `GroupQuery` after another, and hold no connection in between.

    The first column is a unique key. The rows come in its order, from the one that follows `after`.
    """
    key, is_full = columns[0], True
    query = sa.select(*columns).order_by(key.desc() if descending else key)
    while is_full:
        # This bound precedes any in `where`, because SQLite seeks by only the first that it finds.
        bound = [] if after is None else [key < after if descending else key > after]
        with database.read(timeout) as connection:
            rows, is_full = GroupQuery(query.where(*bound, where), size, max_rows).read(connection)
        if rows:
            after = rows[-1][0]
            yield rows
        del rows  # Otherwise this group would stay in memory while the next is read.


def split_by_bytes(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yield the items in groups. No item is taken before its group is asked for."""
    group, total = list[Item](), 0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= GROUP_BYTES:
            yield group
            group, total = [], 0
    if group:
        yield group


def in_pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Join small parts and cut large ones, so that all pieces but the last have `PIECE_BYTES`."""
    pending = bytearray()
    for part in parts:
        pending += part
        while len(pending) >= PIECE_BYTES:
            yield bytes(pending[:PIECE_BYTES])
            del pending[:PIECE_BYTES]
    if pending:
        yield bytes(pending)


def size_of(columns: Iterable[sa.ColumnElement[Any]]) -> sa.ColumnElement[int]:
    """Return the total size of those columns that can be large, which hold JSON or bytes.

    A column may give a better expression for its size in its `info`.
    """
    large = (c for c in columns if isinstance(c.type, JsonText | sa.LargeBinary))
    sizes = [getattr(c, "info", {}).get("size", byte_length(c)) for c in large]
    return functools.reduce(operator.add, sizes) if sizes else sa.literal(0)


def first_keys(
    connection: sa.Connection, key: sa.Column[Any], where: sa.ColumnElement[bool], max_rows: int
) -> list[Any]:
    """Return the keys of as many matching rows as one transaction should update or delete.

    All of a row's columns count, because SQLite rewrites the whole row to change any of them.
    """
    query = GroupQuery(sa.select(key).where(where), size_of(key.table.c), max_rows)
    return [row[0] for row in query.read(connection).rows]


def scan_timeout(database: Database, num_rows: int) -> float | None:
    """Return the deadline for a statement that may scan this many rows, or None for the usual."""
    return database.timeout * num_rows / ROWS_PER_TIMEOUT if num_rows > ROWS_PER_TIMEOUT else None
