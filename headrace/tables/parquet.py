"""Reads and writes Parquet. A column that was read from Parquet is written back untouched."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.tables.table import (
    BLOCK_CHARACTERS,
    BLOCK_ROWS,
    NewColumn,
    RowBlock,
    Table,
    ValueType,
    as_json,
    as_text,
)
from jobs.model.errors import ConfigurationError

ROW_GROUP_BYTES = 32 * 2**20
READ_BUFFER_BYTES = 2**20
# Each row of a struct has all its fields, so objects with more keys than this are kept as JSON.
MAX_FIELDS = 256
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


@dataclass
class ArrowBlock:
    batch: Any

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def column(self, index: int) -> list[Any]:
        array = self.batch.column(index)
        if pa.types.is_float32(array.type):
            # Going through text turns 0.1 into 0.1, and not into 0.10000000149011612.
            array = array.cast(pa.string()).cast(pa.float64())
        elif (printable := _with_times_as_text(array.type)) != array.type:
            array = array.cast(printable, safe=False)
        return list(array.to_pylist())


def read_parquet(file: IO[bytes], limit: int | None) -> Table:
    with _reading():
        parquet = pq.ParquetFile(file, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
    metadata, (schema, index) = parquet.metadata, _with_range_index(parquet.schema_arrow)
    if index is not None and len(index) != metadata.num_rows:
        # Another program has removed rows, and left the metadata as it was.
        schema, index = parquet.schema_arrow, None
    size = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    block_rows = max(1, min(BLOCK_ROWS, BLOCK_CHARACTERS * metadata.num_rows // max(size, 1)))
    num_rows = min(metadata.num_rows, limit or metadata.num_rows)

    def blocks() -> Iterator[RowBlock]:
        start = 0
        with _reading():
            for batch in parquet.iter_batches(block_rows, use_threads=False):
                end = min(start + batch.num_rows, num_rows)
                arrays = batch.slice(0, end - start).columns
                if index:
                    arrays.append(pa.array(index[start:end], pa.int64()))
                yield ArrowBlock(pa.record_batch(arrays, schema=schema))
                if end == num_rows:
                    return
                start = end

    return Table(schema.names, num_rows, blocks, schema)


def write_parquet(
    file: IO[bytes],
    table: Table,
    added: Sequence[NewColumn],
    blocks: Iterable[tuple[RowBlock, list[Sequence[Any]]]],
    compression: str,
) -> None:
    names = map(_encodable, table.columns)
    old = table.schema or pa.schema(map(pa.field, names, _infer_types(table)))
    new = [pa.field(name, _arrow_type(kind)) for name, kind in added]
    schema, group, size = pa.schema([*old, *new], old.metadata), [], 0
    with pq.ParquetWriter(file, schema, compression=compression) as writer:
        for block, columns in blocks:
            if isinstance(block, ArrowBlock):
                arrays = block.batch.columns
            else:
                arrays = [_array(block.column(n), kind) for n, kind in enumerate(old.types)]
            for values, column, field in zip(columns, added, new, strict=True):
                if column.type is None:
                    values = [None if value is None else as_json(value) for value in values]
                arrays.append(_array(values, field.type))
            group.append(pa.record_batch(arrays, schema=schema))
            if (size := size + group[-1].nbytes) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ConfigurationError(f"it is not a Parquet file, or is damaged ({error})") from None


def _with_range_index(schema: Any) -> tuple[Any, range | None]:
    """pandas saves evenly spaced ids in the metadata alone. Return a schema with their column."""
    match described := schema.pandas_metadata:
        case {"index_columns": [{"kind": "range", "name": str(name)} as index]} if (
            name not in schema.names
        ):
            column = {"name": name, "field_name": name, "metadata": None}
            described["columns"].append(column | {"pandas_type": "int64", "numpy_type": "int64"})
            pandas = {b"pandas": json.dumps(described | {"index_columns": [name]})}
            schema = schema.append(pa.field(name, pa.int64()))
            ids = range(index["start"], index["stop"], index["step"])
            return schema.with_metadata(schema.metadata | pandas), ids
    return schema, None


def _with_times_as_text(kind: Any) -> Any:
    """Return the type with text for its times, since Python's own cannot hold nanoseconds."""
    if pa.types.is_duration(kind):
        # Arrow's text for a duration has no unit, so Python's is used, to the microsecond.
        return pa.duration("us") if kind.unit == "ns" else kind
    if pa.types.is_temporal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_times_as_text(kind.key_type), _with_times_as_text(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        item = _with_times_as_text(kind.value_type)
        return kind if item == kind.value_type else pa.large_list(item)
    return kind


def _infer_types(table: Table) -> list[Any]:
    """Return for each column the type that holds all its values exactly, or else text."""
    types = [pa.null()] * len(table.columns)
    # The second pass checks the first blocks against what the later ones made of each type.
    for _ in range(2):
        for block in table.blocks():
            types = [_widened(kind, block.column(n)) for n, kind in enumerate(types)]
    # Parquet cannot hold a record with no fields.
    return [pa.string() if kind == pa.null() or "struct<>" in str(kind) else kind for kind in types]


def _widened(kind: Any, values: Sequence[Any]) -> Any:
    if kind == pa.string() or _count_fields(kind) > MAX_FIELDS or not _are_alike(values):
        return pa.string()
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.array(values).type)]
        widened = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        pa.array(values, widened)
    except CONVERSION_ERRORS:
        return pa.string()
    return widened


def _are_alike(values: Sequence[Any]) -> bool:
    """pyarrow would make a number of True, or drop a time of day, to fit the values beside it."""
    present = [value for value in values if value is not None]
    if (classes := set(map(type, present))) == {list}:
        return _are_alike([item for value in present for item in value])
    if classes == {dict}:
        names = {name for value in present for name in value}
        fields = ([value.get(name) for value in present] for name in names)
        return len(names) <= MAX_FIELDS and all(map(_are_alike, fields))
    return len(classes) <= 1 or classes == {int, float}


def _count_fields(kind: Any) -> int:
    return 1 + sum(_count_fields(kind.field(n).type) for n in range(kind.num_fields))


def _encodable(text: str) -> bytes:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace")


def _array(values: Sequence[Any], kind: Any) -> Any:
    if kind == pa.string():
        values = [None if value is None else _encodable(as_text(value)) for value in values]
    return pa.array(values, kind)


def _arrow_type(kind: ValueType) -> Any:
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(each) for name, each in kind.items()})
    return pa.type_for_alias(kind or "string")
