"""Runs each trial in a process of its own, since a device fault spoils the process that has it."""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

Result = TypeVar("Result")


class Trials:
    def __init__(self, seconds_in_all: float, seconds_each: float) -> None:
        self.failures: list[str] = []
        self._deadline = time.monotonic() + seconds_in_all
        self._seconds_each = seconds_each
        # The server imports torch once for all of them, and never starts CUDA.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["benchmarks.gpu.report"])

    def run(self, name: str, trial: Callable[[], Result]) -> Result | None:
        """None if it failed, which is printed."""
        ours, theirs = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_run, args=(trial, theirs))
        process.start()
        theirs.close()
        result: Result | None = None
        failure = "out of time"
        try:
            if ours.poll(max(0, min(self._seconds_each, self._deadline - time.monotonic()))):
                result, failure = ours.recv()
        except EOFError:
            failure = "its process died"
        finally:
            process.kill()
            process.join()
        if failure:
            self.failures.append(name)
            print(f"FAILED {name}: {failure}", flush=True)
        return result


def _run(trial: Callable[[], object], pipe: Connection) -> None:
    try:
        pipe.send((trial(), ""))
    except Exception as error:
        traceback.print_exc()
        pipe.send((None, f"{type(error).__name__}: {error}"))
