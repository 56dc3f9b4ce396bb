"""Runs the parts of one process, each in a thread, until a signal comes or one of them ends."""

import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

Part = Callable[[threading.Event], None]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 1.0  # make passes on a signal that its whole group has just been sent


def run_parts(parts: list[Part], stopping: threading.Event) -> None:
    """Raises what the first failing part raised, once all have stopped."""
    impatient_at = math.inf

    def stop(number: int, _: object) -> None:
        nonlocal impatient_at
        if time.monotonic() > impatient_at:  # a second signal does not wait
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        impatient_at = min(impatient_at, time.monotonic() + ECHO_SECONDS)
        stopping.set()

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(parts)) as threads:
        running = [threads.submit(part, stopping) for part in parts]
        first, _ = wait(running, return_when=FIRST_COMPLETED)
        stopping.set()
    for part in (*first, *running):
        part.result()
