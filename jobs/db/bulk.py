"""Reads and writes many rows at once, in the way that each database does fastest."""

from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from jobs.db.columns import JsonText
from jobs.db.database import Database

Rows = Sequence[tuple[Any, ...]]


def bulk_insert(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Rows
) -> None:
    """The values go to the driver as they are, with no conversion and no defaults."""
    target = f"{table.name} ({', '.join(columns)})"
    if connection.dialect.name == "sqlite":
        marks = ", ".join("?" * len(columns))
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({marks})", list(rows))
        return
    cursor: Any = connection.connection.cursor()
    try:
        with cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    except psycopg.Error as error:
        connection.invalidate()
        raise sa.exc.DBAPIError.instance("COPY", None, error, psycopg.Error) from error


class BulkUpdate:
    """An update that gives each row values of its own, for columns of integers or of text.

    A text is never empty and has no line break, which holds for ids and for our JSON.
    """

    def __init__(self, update: sa.Update, *columns: str) -> None:
        table: Any = update.table
        self._names = [f"new_{name}" for name in ("id", *columns)]

        def assigning(row_id: Any, *values: Any) -> sa.Update:
            return update.where(table.c.id == row_id).values(
                {
                    name: sa.cast(value, sa.Integer)
                    if isinstance(table.c[name].type, sa.Integer)
                    else sa.type_coerce(value, sa.Text)
                    for name, value in zip(columns, values, strict=True)
                }
            )

        parameters = [sa.bindparam(name, type_=sa.Text) for name in self._names]
        self._one_row = assigning(*parameters)
        # One statement, with a string for each column: psycopg takes longer to quote an array of
        # texts than PostgreSQL takes to store them.
        arrays = (sa.func.string_to_array(parameter, "\n", "") for parameter in parameters)
        given = sa.func.unnest(*arrays).table_valued(*self._names).render_derived("given")
        self._all_rows = assigning(*given.c)

    def run(self, connection: sa.Connection, rows: Rows) -> None:
        """Each row is an id, and then its values."""
        if connection.dialect.name == "sqlite":
            connection.execute(
                self._one_row, [dict(zip(self._names, r, strict=True)) for r in rows]
            )
            return
        columns = zip(*rows, strict=True)
        texts = ("\n".join(["" if v is None else str(v) for v in column]) for column in columns)
        connection.execute(self._all_rows, dict(zip(self._names, texts, strict=True)))


class among(FunctionElement[bool]):
    """`column IN (the list of that name)`, but prepared once for lists of any length."""

    inherit_cache = True

    def __init__(self, column: sa.Column[Any], name: str) -> None:
        super().__init__(column, sa.bindparam(name, type_=JsonText))


@compiles(among)
def _among(element: among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY (ARRAY (SELECT json_array_elements_text(CAST ({values} AS json))))"


def delete_in_groups(
    database: Database, key: sa.Column[Any], where: sa.ColumnElement[bool], size: int = 1000
) -> Iterator[None]:
    """A short transaction a step. `key` must tell apart the rows that `where` selects."""
    remaining = where
    while True:
        with database.read() as connection:
            keys = connection.scalars(
                sa.select(key).where(remaining).order_by(key).limit(size)
            ).all()
        if not keys:
            return
        with database.write() as connection:
            connection.execute(key.table.delete().where(where, key.in_(keys)))
        remaining = where & (key > keys[-1])
        yield


def distinct_values(column: sa.Column[Any], where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """Hops through an index from one value to the next, however many rows have each."""
    first = sa.select(column).where(where).order_by(column).limit(1)
    known = sa.select(first.correlate(None).scalar_subquery().label("value")).cte(recursive=True)
    following = first.where(column > known.c.value).correlate(known).scalar_subquery()
    known = known.union_all(sa.select(following).where(known.c.value.is_not(None)))
    return sa.select(known.c.value).where(known.c.value.is_not(None))
