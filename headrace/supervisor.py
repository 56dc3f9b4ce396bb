"""Runs the parts of one process, each in a thread, until a signal comes or one of them ends."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

Part = Callable[[threading.Event], None]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_parts(parts: list[Part], stopping: threading.Event) -> None:
    """Raises what the first failing part raised, once all have stopped."""

    def stop(*_: object) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second signal does not wait
        stopping.set()

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(parts)) as threads:
        running = [threads.submit(part, stopping) for part in parts]
        first, _ = wait(running, return_when=FIRST_COMPLETED)
        stop()
    for part in (*first, *running):
        part.result()
