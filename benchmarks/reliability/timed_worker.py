"""The `headrace` command, patched to measure the CPU time that a worker spends on job checkpoints.

At shutdown it prints that time, and the worker's and the engine's CPU times since the model loaded.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil

from gpu_worker.runtime.local import LocalRuntime
from gpu_worker.worker import Worker
from headrace.cli import main
from jobs.queue.claim import Claims

seconds: Counter[str] = Counter()


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        start, result = time.thread_time(), method(*arguments)
        seconds.update({"checkpoints": time.thread_time() - start})
        return result

    return run


def cpu_seconds() -> dict[str, Any]:
    engine = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return {"worker": time.process_time(), "engine": engine}


def finish_loading(*arguments: Any, begin: Any = LocalRuntime._finish_loading) -> None:
    begin(*arguments)
    seconds.subtract(cpu_seconds())


def report(_: Worker) -> None:
    seconds.update(cpu_seconds())
    print(json.dumps({f"{name}_cpu_seconds": round(value, 4) for name, value in seconds.items()}))


if __name__ == "__main__":
    for owner, name, replacement in (
        (Claims, "save_checkpoints", timed(Claims.save_checkpoints)),
        (LocalRuntime, "_take_checkpoints", timed(LocalRuntime._take_checkpoints)),
        (LocalRuntime, "_finish_loading", finish_loading),
        (Worker, "_drain", report),
    ):
        setattr(owner, name, replacement)
    main()
