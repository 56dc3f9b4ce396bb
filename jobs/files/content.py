"""Reads an uploaded file, a chunk at a time."""

import io
from typing import IO, Any

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.files import CHUNK_BYTES, file_chunks


class ContentGone(Exception):
    """The file was erased while it was being read."""


def open_upload(database: Database, file_id: str, size: int, position: int = 0) -> IO[bytes]:
    return io.BufferedReader(_ChunkReader(database, file_id, size, position), CHUNK_BYTES)


class _ChunkReader(io.RawIOBase):
    def __init__(self, database: Database, file_id: str, size: int, position: int) -> None:
        self._database = database
        self._file_id = file_id
        self._position = position
        self._size = size

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, CHUNK_BYTES)
        data = memoryview(self._read_chunk(number))[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_chunk(self, number: int) -> Any:
        query = sa.select(file_chunks.c.content).filter_by(file_id=self._file_id, number=number)
        query = query.execution_options(binary=True)
        with self._database.read() as connection:
            if (value := connection.scalar(query)) is None:
                raise ContentGone(f"{self._file_id} was erased while it was being read")
            return value
