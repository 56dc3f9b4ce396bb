"""A table's distinct prompts and their answers, in a SQLite file in the run's state folder.

A row finds its answer by a hash of its cells and of the options that shape the answer. So identical
prompts run once, a later run can reuse the answers of an earlier one, and no row can get an answer
that was meant for another.
"""

import contextlib
import errno
import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.run.lines import RequestFailure
from jobs.model.usage import Usage

FILE_NAME = "prompts.db"
# The cells come last, so that a query of the other columns does not read through a long text.
SCHEMA = """
CREATE TABLE IF NOT EXISTS prompts (
    id INTEGER PRIMARY KEY,
    key BLOB NOT NULL UNIQUE,
    rows INTEGER NOT NULL DEFAULT 1,  -- This many rows of the table have the prompt.
    tries INTEGER NOT NULL DEFAULT 0,  -- It has failed this often in ways that can be mended.
    max_characters INTEGER,  -- Each cell is truncated to this length.
    failure TEXT,
    usage TEXT,
    answer TEXT,
    cells BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS pending ON prompts (id) WHERE answer IS NULL AND failure IS NULL;
PRAGMA cache_size = -32768;
"""
PENDING = "answer IS NULL AND failure IS NULL"


class StoredPrompt(NamedTuple):
    id: int
    rows: int
    tries: int
    max_characters: int | None
    cells: list[str]


class StoredAnswer(NamedTuple):
    values: list[Any] | None
    failure: RequestFailure | None
    is_truncated: bool
    usage: Usage


class PromptStore:
    """One thread at a time may use a store."""

    def __init__(self, connection: sqlite3.Connection, recipe: str) -> None:
        self._db = connection
        self._hash = hashlib.blake2b(_encode(recipe), digest_size=16)

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        return self._db

    def key_of(self, cells: Sequence[str], salt: int) -> bytes:
        """Return a prompt's key. Prompts with different salts are never taken to be the same."""
        hashed = self._hash.copy()
        hashed.update(_encode([salt, *cells]))
        return hashed.digest()

    def load(self, prompts: Iterable[tuple[bytes, Sequence[str]]], *, is_resumed: bool) -> None:
        """Add the key and the cells of each row. A new run forgets all but the earlier answers."""
        with self._db:
            if not is_resumed:
                self._db.execute("DELETE FROM prompts WHERE answer IS NULL")
            self._db.execute("UPDATE prompts SET rows = 0")
            self._db.executemany(
                "INSERT INTO prompts (key, cells) VALUES (?, ?) "
                "ON CONFLICT (key) DO UPDATE SET rows = rows + 1",
                ((key, _encode(cells)) for key, cells in prompts),
            )

    def count_rows(self) -> dict[str, int]:
        """Count the table's rows, with the names that a batch has for its lines."""
        counts = self._db.execute(
            "SELECT total(rows), total(rows * (answer NOT NULL)), total(rows * (failure NOT NULL)) "
            "FROM prompts"
        ).fetchone()
        return dict(zip(("total", "completed", "failed"), map(int, counts), strict=True))

    def pending(self, ids: Sequence[int] | None = None) -> Iterator[StoredPrompt]:
        """Yield the prompts that have yet to run, in the table's order."""
        among = f"AND id IN ({', '.join('?' * len(ids))})" if ids else ""
        query = "SELECT id, rows, tries, max_characters, cells FROM prompts"
        found = self._db.execute(f"{query} WHERE {PENDING} {among} ORDER BY id", ids or ())
        with contextlib.closing(found):
            for id_, rows, tries, max_characters, cells in found:
                yield StoredPrompt(id_, rows, tries, max_characters, json.loads(cells))

    def succeed(self, prompt: StoredPrompt, values: list[Any], usage: Usage) -> None:
        row = json.dumps(values, separators=(",", ":")), json.dumps(usage), prompt.id
        self._db.execute("UPDATE prompts SET answer = ?, usage = ? WHERE id = ?", row)

    def fail(self, prompt: StoredPrompt, failure: RequestFailure, usage: Usage) -> None:
        row = json.dumps([failure.code, failure.message]), json.dumps(usage), prompt.id
        self._db.execute("UPDATE prompts SET failure = ?, usage = ? WHERE id = ?", row)

    def try_again(self, prompt: StoredPrompt, max_characters: int | None) -> None:
        query = "UPDATE prompts SET tries = tries + 1, max_characters = ? WHERE id = ?"
        self._db.execute(query, (max_characters, prompt.id))

    def answer(self, key: bytes) -> StoredAnswer:
        query = "SELECT answer, failure, max_characters, usage FROM prompts WHERE key = ?"
        answer, failure, max_characters, usage = self._db.execute(query, (key,)).fetchone()
        if not (answer or failure):
            failure = '["batch_cancelled", "The run\'s batch was cancelled before this row ran."]'
        return StoredAnswer(
            answer and json.loads(answer),
            failure and RequestFailure(*json.loads(failure)),
            max_characters is not None,
            Usage(*json.loads(usage or "[]")),
        )


@contextlib.contextmanager
def open_store(path: Path, recipe: str) -> Iterator[PromptStore]:
    """`recipe` describes everything that decides an answer, apart from the row's cells."""
    try:
        with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            connection.executescript(SCHEMA)
            yield PromptStore(connection, recipe)
    except sqlite3.DatabaseError as error:
        is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error), str(path)) from error


def _encode(value: object) -> bytes:
    # Half of a surrogate pair becomes its JSON escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
