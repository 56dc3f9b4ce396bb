"""The formats of tables, which a file's extension chooses."""

from enum import Enum
from pathlib import PurePath
from typing import Self


class TableFormat(Enum):
    CSV = (".csv",)
    TSV = (".tsv", ".tab", ".txt")  # Excel saves tab-separated text as .txt.
    JSONL = (".jsonl", ".ndjson", ".json")
    PARQUET = (".parquet", ".pq")
    XLSX = (".xlsx", ".xlsm")

    @classmethod
    def of(cls, name: str) -> Self | None:
        path = PurePath(name.lower())
        suffix = path.with_suffix("").suffix if has_gzip_extension(name) else path.suffix
        return next((each for each in cls if suffix in each.value), None)


def has_gzip_extension(name: str) -> bool:
    return PurePath(name.lower()).suffix in (".gz", ".gzip")
