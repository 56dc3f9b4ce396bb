"""Runs each component of a process in a thread, until a signal arrives or a component ends."""

import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from jobs.model.clock import Clock

# A component runs until the event that it is given is set.
Component = Callable[[threading.Event], None]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A signal repeated within this time counts once. For example, `make` forwards a signal to its
# child even though the whole process group has just received that signal.
DUPLICATE_SIGNAL_SECONDS = 1.0


def run_components(
    components: list[Component], stopping: threading.Event, clock: Clock = time.monotonic
) -> None:
    """Run the components until all have stopped, then raise the first failure, if any."""
    force_exit_after = math.inf

    def stop(number: int, _: object) -> None:
        nonlocal force_exit_after
        # A second signal ends the process at once, without waiting for the components.
        if clock() > force_exit_after:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        force_exit_after = min(force_exit_after, clock() + DUPLICATE_SIGNAL_SECONDS)
        stopping.set()

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(components)) as threads:
        running = [threads.submit(component, stopping) for component in components]
        first, _ = wait(running, return_when=FIRST_COMPLETED)
        stopping.set()
    for component in (*first, *running):
        component.result()
