"""Runs each component of a process in a thread, until SIGINT, SIGTERM or the end of any one."""

import logging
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

log = logging.getLogger(__name__)


def run_components(
    components: list[Component], stopping: threading.Event, clock: Clock = time.monotonic
) -> None:
    """Run each component in a thread, and stop them all on SIGINT, SIGTERM or when one ends.

    Once all have stopped, raise the first failure, if any.
    """
    force_exit_after = math.inf

    def stop(number: int, _: object) -> None:
        nonlocal force_exit_after
        # A second signal kills the process at once, unless it closely follows the first.
        if clock() > force_exit_after:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        force_exit_after = min(force_exit_after, clock() + DUPLICATE_SIGNAL_SECONDS)
        stopping.set()

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(components)) as threads:
        running = [threads.submit(component, stopping) for component in components]
        first, others = wait(running, return_when=FIRST_COMPLETED)
        stopping.set()
        # The others may take a minute to stop if the database has gone silent.
        if others and force_exit_after < math.inf:
            log.info("Stopping. A second signal ends the process at once.")
    for component in (*first, *running):
        component.result()
