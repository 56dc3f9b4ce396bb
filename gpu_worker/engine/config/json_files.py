"""Reads a model's JSON files without transformers, which some processes never import."""

import json
from pathlib import Path
from typing import Any

from gpu_worker.engine.errors import SetupError


def read_json(file: Path, kind: type = dict) -> Any:
    """Return the object in one of a model's files, or the list. A missing file counts as empty."""
    try:
        value = json.loads(file.read_bytes()) if file.exists() else kind()
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {file}: {error}") from error
    if not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise SetupError(f"Cannot read {file}: it should hold {expected}")
    return value
