"""Queries that jobs, files, batches and webhooks share: create, get and list for one tenant."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from enum import EnumType
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import sqlalchemy as sa

from jobs.db.database import Database, Row, now
from jobs.db.groups import read_in_groups, size_of
from jobs.model.errors import Refusal
from jobs.model.ids import is_id, new_id

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")
Condition = sa.ColumnElement[bool]


@dataclass(frozen=True)
class IdempotencyKey:
    """The hash of an Idempotency-Key header, and the fingerprint of the request that sent it."""

    digest: str
    fingerprint: str

    @classmethod
    def of(cls, header: str | None, fingerprint: str) -> Self | None:
        return cls(hashlib.sha256(header.encode()).hexdigest(), fingerprint) if header else None


class RecordType(Generic[Record]):
    """Ties a table to the dataclass that its rows are read as. Its first field is `id`."""

    def __init__(
        self,
        noun: str,
        prefix: str,
        table: sa.Table,
        record: type[Record],
        *,
        visible: Condition | None = None,
        computed: Mapping[str, sa.ColumnElement[Any]] | None = None,
        size: sa.ColumnElement[int] | None = None,
    ) -> None:
        self.noun = noun
        self.prefix = prefix
        self.table = table
        self.visible = sa.true() if visible is None else visible
        self._record = record
        sources = {**table.c, **(computed or {})}
        self.columns = [sources[field.name].label(field.name) for field in fields(record)]
        self.size = size_of(self.columns) if size is None else size
        is_wanted = (table.c.id == sa.bindparam("id")) & (table.c.tenant == sa.bindparam("tenant"))
        # This query is built in advance, because it runs each time that a client polls a record.
        self.by_id = sa.select(*self.columns).where(is_wanted, self.visible)

    def read(self, row: Row) -> Record:
        pairs = zip(fields(self._record), row, strict=False)
        return self._record(*(f.type(v) if isinstance(f.type, EnumType) else v for f, v in pairs))

    def not_found(self, param: str | None) -> Refusal:
        code = f"{self.noun.replace(' ', '_')}_not_found"
        return Refusal(f"There is no {self.noun} with this id.", code=code, param=param, status=404)

    def with_id(self, tenant: str, record_id: str) -> Condition:
        """Return the condition that selects this record, if it is visible and the tenant's own."""
        if not is_id(self.prefix, record_id):
            return sa.false()
        return (self.table.c.id == record_id) & (self.table.c.tenant == tenant) & self.visible


class Records(Generic[Record]):
    def __init__(self, database: Database, kind: RecordType[Record]) -> None:
        self._database = database
        self._kind = kind
        self._table = kind.table

    def get(self, tenant: str, record_id: str, param: str | None = None) -> Record:
        kind, row = self._kind, None
        if is_id(kind.prefix, record_id):
            with self._database.read() as connection:
                row = connection.execute(kind.by_id, {"id": record_id, "tenant": tenant}).first()
        if row is None:
            raise kind.not_found(param)
        return kind.read(row)

    def page(
        self,
        tenant: str,
        limit: int,
        after: str | None,
        *filters: Condition,
        oldest_first: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Record]:
        """Return up to `limit` records. They are read in groups, as the caller takes them."""
        if after:
            self._check_cursor(tenant, after)
        kind = self._kind
        groups = read_in_groups(
            self._database,
            kind.columns,
            sa.and_(kind.table.c.tenant == tenant, kind.visible, *filters),
            kind.size,
            limit,
            after=after or None,
            descending=not oldest_first,
            timeout=timeout,
        )
        return map(kind.read, islice(chain.from_iterable(groups), limit))

    def create(
        self,
        tenant: str,
        key: IdempotencyKey | None,
        then: Callable[[sa.Connection, str], None] | None = None,
        **values: Any,
    ) -> Record:
        """Insert and commit a record. `then` is called with its id, in the same transaction.

        If the idempotency key was used before, return the earlier record instead, or raise Refusal
        if that record came from a different request.
        """
        insert = self._database.insert(self._table).values(
            id=new_id(self._kind.prefix), tenant=tenant, created_at=now(), **values
        )
        if key:
            insert = insert.values(idempotency_key=key.digest, fingerprint=key.fingerprint)
        with self._database.write() as connection:
            returning = insert.on_conflict_do_nothing().returning(*self._kind.columns)
            if (row := connection.execute(returning).first()) and then:
                then(connection, row.id)
        if row is None:
            # An earlier record has this key. If it has just been deleted, insert again.
            return self.replay(tenant, key) or self.create(tenant, key, then, **values)
        return self._kind.read(row)

    def replay(self, tenant: str, key: IdempotencyKey | None) -> Record | None:
        """Return the record that was created with this idempotency key, if there is any.

        Raise Refusal if the key was used with a different request.
        """
        if key is None:
            return None
        table = self._table
        query = sa.select(*self._kind.columns, table.c.fingerprint).where(
            table.c.tenant == tenant, table.c.idempotency_key == key.digest
        )
        with self._database.read() as connection:
            row = connection.execute(query).first()
        if row and row.fingerprint != key.fingerprint:
            raise Refusal(
                "This Idempotency-Key was already used with a different request.",
                code="idempotency_key_reused",
                param="Idempotency-Key",
                status=409,
            )
        return self._kind.read(row) if row else None

    def _check_cursor(self, tenant: str, after: str) -> None:
        """Refuse a pagination cursor that is malformed or that names another tenant's record.

        The id of an erased record is accepted, so a client can delete records while it lists them.
        """
        if not is_id(self._kind.prefix, after):
            message = f"after should be the id of a {self._kind.noun}."
            raise Refusal(message, code="invalid_value", param="after")
        with self._database.read() as connection:
            owner = connection.scalar(sa.select(self._table.c.tenant).filter_by(id=after))
        if owner not in (None, tenant):
            raise self._kind.not_found("after")
