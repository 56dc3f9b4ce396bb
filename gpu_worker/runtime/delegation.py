"""Lets an engine's process have its worker read a model's config and tokenizer.

Those need transformers, which the worker imports anyway, while the engine imports torch. Importing
it in the engine too would delay each start by over a second, and take memory for good.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from gpu_worker.engine.errors import SetupError

Result = TypeVar("Result")


class DelegatedReader:
    """The engine's end of the pipe, which any thread may use."""

    def __init__(self, worker: Connection) -> None:
        self._worker = worker
        self._lock = threading.Lock()

    def __call__(self, read: Callable[[Path], Result], folder: Path) -> Result:
        with self._lock:
            self._worker.send((read, folder))
            reply: Result | SetupError = self._worker.recv()
        if isinstance(reply, SetupError):
            raise reply
        return reply


def import_transformers() -> None:
    """Import transformers' tokenizers. If torch is not loaded yet, block it, to save 200 MiB."""
    if "torch" not in sys.modules:
        # Without this setting, transformers warns that torch is missing.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
    # A thread that comes second waits for the whole package, so their imports never interleave.
    for name in ("transformers", "transformers.models.auto.tokenization_auto"):
        importlib.import_module(name)


def serve_reads(engine: Connection) -> None:
    """Answer an engine's `DelegatedReader` until the engine ends."""
    with engine, contextlib.suppress(EOFError, OSError):
        while True:
            read, folder = engine.recv()
            try:
                import_transformers()
                reply = read(folder)
            except Exception as error:
                reply = as_setup_error(error, folder)
            engine.send(reply)


def as_setup_error(error: Exception, what: object) -> SetupError:
    # A malformed config can cause any exception, far from where the config was read.
    unexpected = SetupError(f"Cannot load {what}: {type(error).__name__}: {error}")
    return error if isinstance(error, SetupError) else unexpected
