"""A table together with its task: the prompt of each row, and the row's new values."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import compress, count, repeat
from typing import Any

from headrace.map.image_cells import ImageCells
from headrace.map.prompt_store import PromptEntry, PromptStore, StoredAnswer
from headrace.map.tasks import RecordTask, RowTask
from headrace.tables.table import NewColumn, RowBlock, Table, as_text, find_columns
from jobs.model.errors import ConfigurationError

MAX_LISTED_COLUMNS = 100


class MappedTable:
    def __init__(
        self, table: Table, task: RowTask, prefix: str, images: ImageCells, *, is_sampled: bool
    ) -> None:
        """Raise ConfigurationError if the task needs a missing column, or adds one that exists.

        With `is_sampled`, rows with the same prompt each get an answer of their own.
        """
        self.table, self.task, self._is_sampled = table, task, is_sampled
        self.images = images
        self.used = [_find_column(name, table.columns) for name in task.names]
        added = [*task.columns, NewColumn("error", "string")]
        self.added = [column._replace(name=prefix + column.name) for column in added]
        names = [column.name for column in self.added]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ConfigurationError(
                f"`map` adds a column {repeated[0]!r} itself, so give the answer another name"
            )
        if taken := [name for name in names if name in table.columns]:
            is_renamed_alone = taken == names[:1] and not isinstance(task, RecordTask)
            raise ConfigurationError(
                f"The table already has a column {taken[0]!r}. Give "
                + ("--column another name" if is_renamed_alone else "a --column-prefix")
            )
        # These are counted while the prompts are loaded.
        self.num_empty_rows = self.num_characters = 0

    def load_into(self, store: PromptStore, *, is_resumed: bool) -> None:
        def entries() -> Iterator[PromptEntry]:
            for _, rows, found in self._prompt_blocks(store):
                texts = list(map("".join, rows))
                self.num_characters += sum(map(len, texts))
                self.num_empty_rows += sum(not text.strip() for text in texts)
                yield from found

        store.load(entries(), is_resumed=is_resumed)

    def answered_blocks(self, store: PromptStore) -> Iterator[tuple[RowBlock, list[StoredAnswer]]]:
        return ((block, store.answers(found)) for block, _, found in self._prompt_blocks(store))

    def new_values(self, answers: list[StoredAnswer]) -> list[Sequence[Any]]:
        """Return the values of each new column. A row that failed has only its error."""
        empty = [None] * len(self.task.columns)
        rows = ([*(a.values or empty), a.failure and str(a.failure)] for a in answers)
        return list(zip(*rows, strict=True))

    def _prompt_blocks(
        self, store: PromptStore
    ) -> Iterator[tuple[RowBlock, list[tuple[str, ...]], list[PromptEntry]]]:
        """Yield each block with its rows' cells for the templates, and its entries in the store."""
        salts: Iterator[int] = count() if self._is_sampled else repeat(0)
        is_image = [name in self.task.images for name in self.task.names]
        # An image's path is not normalised, because it must match the file's name exactly.
        readers = [as_text if flag else _prompt_text for flag in is_image]
        for block in self.table.blocks():
            columns = (
                map(read, block.column(n)) for read, n in zip(readers, self.used, strict=True)
            )
            rows, own = list(zip(*columns, strict=True)), salts
            if any(is_image):
                versions = (map(self.images.version, compress(row, is_image)) for row in rows)
                own = (_join_salts(next(salts), *each) for each in versions)
            yield block, rows, list(map(store.entry, rows, own))


def _prompt_text(cell: Any) -> str:
    # macOS may store an accent apart from its letter, a form that models have seen little of.
    return unicodedata.normalize("NFC", as_text(cell))


def _find_column(name: str, columns: list[str]) -> int:
    if len(found := find_columns(name, columns)) == 1:
        return found[0]
    listed = ", ".join(f"{column[:100]!r}" for column in columns[:MAX_LISTED_COLUMNS])
    problem = "names several columns" if found else "is not a column"
    advice = "" if found else ". For braces that are text, write {{ and }}"
    raise ConfigurationError(f"{{{name[:100]!s}}} {problem}. The columns are {listed}{advice}")


def _join_salts(*salts: int) -> int:
    """The result is stored, so it cannot be `hash`, which differs between versions of Python."""
    return int.from_bytes(hashlib.blake2b(repr(salts).encode(), digest_size=7).digest())
