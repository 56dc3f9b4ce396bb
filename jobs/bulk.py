"""Writes many rows at once, in the way that each database does fastest."""

from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa

from jobs.database import Database


def bulk_insert(
    connection: sa.Connection,
    table: sa.Table,
    columns: Sequence[str],
    rows: Sequence[tuple[Any, ...]],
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


def bulk_update(
    connection: sa.Connection,
    update: sa.Update,
    columns: Sequence[str],
    rows: Sequence[tuple[Any, ...]],
) -> None:
    """Each row is an id, and then its columns' values as the driver takes them."""
    table: Any = update.table
    types = {name: table.c[name].type for name in ("id", *columns)}
    types = {name: t if isinstance(t, sa.Integer) else sa.Text() for name, t in types.items()}
    if connection.dialect.name == "sqlite":
        given: Any = {name: sa.bindparam(f"new_{name}", type_=t) for name, t in types.items()}
        parameters: Any = [{f"new_{n}": v for n, v in zip(types, row, strict=True)} for row in rows]
    else:  # one statement, where a statement for each row would take three times as long
        arrays = [sa.bindparam(f"new_{name}", type_=sa.ARRAY(t)) for name, t in types.items()]
        given = sa.func.unnest(*arrays).table_valued(*types).render_derived("given").c
        values = map(list, zip(*rows, strict=True))
        parameters = {array.key: value for array, value in zip(arrays, values, strict=True)}
    update = update.where(table.c.id == given["id"]).values({name: given[name] for name in columns})
    connection.execute(update, parameters)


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
