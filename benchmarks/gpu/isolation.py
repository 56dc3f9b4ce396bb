"""Runs each benchmark case in its own process, since a CUDA fault breaks the whole process."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

Result = TypeVar("Result")


class IsolatedRunner:
    def __init__(
        self, total_seconds: float, case_seconds: float, preload: Sequence[str] = ()
    ) -> None:
        self.failures: list[str] = []
        self._deadline = time.monotonic() + total_seconds
        self._case_seconds = case_seconds
        # The fork server imports the `preload` modules once for all cases, and never starts CUDA.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(list(preload))

    def run(self, name: str, case: Callable[[], Result]) -> Result | None:
        """Return the case's result. If the case fails or times out, print why and return None."""
        receiver, sender = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_run, args=(case, sender))
        process.start()
        sender.close()
        result: Result | None = None
        failure = "out of time"
        try:
            if receiver.poll(max(0, min(self._case_seconds, self._deadline - time.monotonic()))):
                result, failure = receiver.recv()
        except EOFError:
            failure = "its process died"
        finally:
            process.kill()
            process.join()
        if failure:
            self.failures.append(name)
            print(f"FAILED {name}: {failure}", flush=True)
        return result


def _run(case: Callable[[], object], pipe: Connection) -> None:
    try:
        pipe.send((case(), ""))
    except Exception as error:
        traceback.print_exc()
        pipe.send((None, f"{type(error).__name__}: {error}"))
