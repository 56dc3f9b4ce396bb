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

from headrace.run.lines import RequestFailure, compact_json
from jobs.model.job import Json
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
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    answer_tokens INTEGER NOT NULL DEFAULT 0,
    failure TEXT,
    answer BLOB,
    cells BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS pending ON prompts (id) WHERE answer IS NULL AND failure IS NULL;
CREATE TABLE IF NOT EXISTS weights (model TEXT, fingerprint TEXT, UNIQUE (model, fingerprint));
PRAGMA cache_size = -32768;
"""
PENDING = "answer IS NULL AND failure IS NULL"
SELECT_PENDING = f"SELECT id, rows, tries, max_characters, cells FROM prompts WHERE {PENDING}"
USAGE = "prompt_tokens, cached_tokens, answer_tokens"
NOT_RUN = '["batch_cancelled", "The run\'s batch was cancelled before this row ran."]'


# An entry is a prompt's key, and its cells as JSON.
PromptEntry = tuple[bytes, bytes]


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


class PromptStore:
    """One thread at a time may use a store."""

    def __init__(self, connection: sqlite3.Connection, recipe: str) -> None:
        self._db = connection
        self._hash = hashlib.blake2b(compact_json(recipe), digest_size=16)
        # These count the table's rows, under the names that a batch has for its lines.
        self.counts: dict[str, int] = {}

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        return self._db

    def entry(self, cells: Sequence[str], salt: int) -> PromptEntry:
        """Prompts with different salts are never taken to be the same."""
        hashed = self._hash.copy()
        hashed.update(b"%d%b" % (salt, encoded := compact_json(cells)))
        return hashed.digest(), encoded

    def load(self, entries: Iterable[PromptEntry], *, is_resumed: bool) -> None:
        """Add the prompt of each row. A new run forgets all but the earlier answers."""
        with self._db:
            if not is_resumed:
                self._db.execute("DELETE FROM prompts WHERE answer IS NULL")
            self._db.execute("UPDATE prompts SET rows = 0")
            self._db.executemany(
                "INSERT INTO prompts (key, cells) VALUES (?, ?) "
                "ON CONFLICT (key) DO UPDATE SET rows = rows + 1",
                entries,
            )
        totals = "total(rows), total(rows * (answer NOT NULL)), total(rows * (failure NOT NULL))"
        found = self._db.execute(f"SELECT {totals} FROM prompts").fetchone()
        self.counts = dict(zip(("total", "completed", "failed"), map(int, found), strict=True))
        if not self.counts["completed"]:
            with self._db:
                self._db.execute("DELETE FROM weights")

    def add_weights(self, fingerprints: list[Json]) -> None:
        """Record what has answered a batch, since a table may take several batches and runs."""
        insert = "INSERT OR IGNORE INTO weights VALUES (:model, :fingerprint)"
        self._db.executemany(insert, fingerprints)

    def weights(self) -> list[Json]:
        rows = self._db.execute("SELECT model, fingerprint FROM weights ORDER BY rowid")
        return [{"model": model, "fingerprint": fingerprint} for model, fingerprint in rows]

    def pending(self) -> Iterator[StoredPrompt]:
        """Yield the prompts that have yet to run, in the table's order."""
        with contextlib.closing(self._db.execute(f"{SELECT_PENDING} ORDER BY id")) as found:
            yield from map(_stored_prompt, found)

    def find_pending(self, prompt_id: int, tries: int) -> StoredPrompt | None:
        query = f"{SELECT_PENDING} AND id = ? AND tries = ?"
        row = self._db.execute(query, (prompt_id, tries)).fetchone()
        return row and _stored_prompt(row)

    def succeed(self, prompt_id: int, tries: int, values: list[Any], usage: Usage) -> None:
        query = (
            f"UPDATE prompts SET (answer, {USAGE}) = (?, ?, ?, ?) "
            f"WHERE {PENDING} AND id = ? AND tries = ? RETURNING rows"
        )
        for (rows,) in self._db.execute(
            query, (compact_json(values), *usage[:3], prompt_id, tries)
        ):
            self.counts["completed"] += rows

    def fail(self, prompt: StoredPrompt, failure: RequestFailure, usage: Usage) -> None:
        query = f"UPDATE prompts SET (failure, {USAGE}) = (?, ?, ?, ?) WHERE id = ?"
        self._db.execute(
            query, (json.dumps([failure.code, failure.message]), *usage[:3], prompt.id)
        )
        self.counts["failed"] += prompt.rows

    def try_again(self, prompt: StoredPrompt, max_characters: int | None) -> None:
        query = "UPDATE prompts SET tries = tries + 1, max_characters = ? WHERE id = ?"
        self._db.execute(query, (max_characters, prompt.id))

    def answers(self, entries: Sequence[PromptEntry]) -> list[StoredAnswer]:
        keys = [key for key, _ in entries]
        query = "SELECT key, answer, failure, max_characters NOT NULL FROM prompts WHERE key IN"
        found = self._db.execute(f"{query} ({', '.join('?' * len(keys))})", keys).fetchall()
        # Parsing all the answers at once is several times as fast as parsing each.
        values = json.loads(b"[%b]" % b",".join(row[1] or b"null" for row in found))
        by_key = {
            key: StoredAnswer(each, None if each else _failure(failure or NOT_RUN), is_truncated)
            for (key, _, failure, is_truncated), each in zip(found, values, strict=True)
        }
        return [by_key[key] for key in keys]

    def usages(self) -> list[Usage]:
        """Return what each prompt's last request used, in the order of loading."""
        return [Usage(*row) for row in self._db.execute(f"SELECT {USAGE} FROM prompts ORDER BY id")]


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


def _stored_prompt(row: tuple[int, int, int, int | None, bytes]) -> StoredPrompt:
    return StoredPrompt(*row[:4], json.loads(row[4].decode()))


def _failure(stored: str) -> RequestFailure:
    return RequestFailure(*json.loads(stored))
