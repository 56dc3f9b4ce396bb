"""Helpers that read and write many rows efficiently, on both SQLite and PostgreSQL."""

from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from jobs.db.columns import JsonText
from jobs.db.database import Database
from jobs.db.groups import read_in_groups, size_of

Rows = Sequence[tuple[Any, ...]]


def bulk_insert(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Rows
) -> None:
    """Insert rows straight through the driver, without SQLAlchemy's conversions and defaults."""
    target = f"{table.name} ({', '.join(columns)})"
    if connection.dialect.name == "sqlite":
        placeholders = ", ".join("?" * len(columns))
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({placeholders})", list(rows))
        return
    cursor: Any = connection.connection.cursor()
    try:
        with cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    except psycopg.Error as error:
        # SQLAlchemy has not seen this error, so it would keep a connection that may be broken.
        # After a full disk it is sound, and needed to empty the ballast: a new one may be refused.
        if not isinstance(error, psycopg.errors.DiskFull):
            connection.invalidate()
        raise sa.exc.DBAPIError.instance("COPY", None, error, psycopg.Error) from error


class BulkUpdate:
    """An UPDATE that sets different values in each row.

    The columns must be integers, booleans or text. A text value must be non-empty and have no line
    break. Ids and `to_json` output both qualify.
    """

    def __init__(self, update: sa.Update, *columns: str) -> None:
        table: Any = update.table
        self._names = [f"new_{name}" for name in ("id", *columns)]

        def build_update(row_id: Any, *values: Any) -> sa.Update:
            return update.where(table.c.id == row_id).values(
                {
                    name: sa.cast(value, table.c[name].type)
                    if isinstance(table.c[name].type, sa.Integer | sa.Boolean)
                    else sa.type_coerce(value, sa.Text)
                    for name, value in zip(columns, values, strict=True)
                }
            )

        parameters = [sa.bindparam(name, type_=sa.Text) for name in self._names]
        self._one_row = build_update(*parameters)
        # PostgreSQL gets a single statement, with each column's values joined into one string.
        # Arrays would be slower, because psycopg takes longer to quote them than PostgreSQL takes
        # to store them.
        arrays = (sa.func.string_to_array(parameter, "\n", "") for parameter in parameters)
        given = sa.func.unnest(*arrays).table_valued(*self._names).render_derived("given")
        self._all_rows = build_update(*given.c)

    def run(self, connection: sa.Connection, rows: Rows) -> None:
        """Update the rows. Each tuple holds a row's id, and then a new value for each column."""
        if connection.dialect.name == "sqlite":
            connection.execute(
                self._one_row, [dict(zip(self._names, r, strict=True)) for r in rows]
            )
            return
        columns = zip(*rows, strict=True)
        texts = ("\n".join(["" if v is None else str(v) for v in column]) for column in columns)
        connection.execute(self._all_rows, dict(zip(self._names, texts, strict=True)))


class in_list(FunctionElement[bool]):
    """The condition `column IN (...)`, with the list bound as the one JSON parameter `name`.

    The SQL is the same for lists of any length, so the statement is prepared only once.
    """

    inherit_cache = True

    def __init__(self, column: sa.Column[Any], name: str) -> None:
        super().__init__(column, sa.bindparam(name, type_=JsonText))


@compiles(in_list)
def _compile_in_list(element: in_list, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY (ARRAY (SELECT json_array_elements_text(CAST ({values} AS json))))"


def delete_in_groups(
    database: Database,
    key: sa.Column[Any],
    where: sa.ColumnElement[bool],
    size: int = 1000,
    timeout: float | None = None,
) -> Iterator[None]:
    """Delete the matching rows in groups of up to `size`, and yield after each short transaction.

    `key` must be unique among the rows that `where` selects. `timeout` limits the search for them.
    """
    for rows in read_in_groups(database, [key], where, size_of(key.table.c), size, timeout=timeout):
        with database.write() as connection:
            connection.execute(key.table.delete().where(key.in_([r[0] for r in rows]), where))
        yield


def distinct_values(column: sa.Column[Any], where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """Build a query for a column's distinct values, as a loose index scan.

    Given an index on the column, it makes one lookup per value, however many rows share a value.
    """
    first = sa.select(column).where(where).order_by(column).limit(1)
    known = sa.select(first.correlate(None).scalar_subquery().label("value")).cte(recursive=True)
    following = first.where(column > known.c.value).correlate(known).scalar_subquery()
    known = known.union_all(sa.select(following).where(known.c.value.is_not(None)))
    return sa.select(known.c.value).where(known.c.value.is_not(None))
