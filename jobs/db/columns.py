"""The column types and helpers from which the tables are built."""

import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from jobs.model.strict_json import to_json


class JsonText(sa.TypeDecorator[Any]):
    """Stores JSON as escaped ASCII text, because PostgreSQL's jsonb and text both reject NUL."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else to_json(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


class byte_length(FunctionElement[int]):
    """The size of a `JsonText` value, or 0 for null. Only SQLite has to read the value for it."""

    type = sa.Integer()
    inherit_cache = True


@compiles(byte_length)
def _compile_byte_length(element: byte_length, compiler: SQLCompiler, **options: Any) -> str:
    value = compiler.process(element.clauses, **options)
    if compiler.dialect.name == "sqlite":
        return f"coalesce(length(CAST({value} AS BLOB)), 0)"
    return f"coalesce(octet_length({value}), 0)"


# Ids are compared byte by byte, whatever the database's locale is.
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


metadata = sa.MetaData()


def partial_index(
    name: str, where: sa.ColumnElement[bool], *columns: sa.Column[Any], unique: bool = False
) -> None:
    sa.Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


def column_with_default(name: str, kind: Any, default: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def owned_table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    """Define a table whose rows belong to a tenant and may be created with an idempotency key."""
    table = sa.Table(
        name,
        metadata,
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("idempotency_key", sa.Text),  # This is a hash of the client's key.
        # The fingerprint is a hash of the request that first used the idempotency key.
        sa.Column("fingerprint", sa.Text),
        *columns,
    )
    key = table.c.idempotency_key
    partial_index(f"{name}_by_key", key.is_not(None), table.c.tenant, key, unique=True)
    return table
