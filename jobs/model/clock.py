"""The type of the clocks that time polls and caches. Tests pass a fake clock to control time."""

from collections.abc import Callable

# A clock returns seconds since an arbitrary start, as `time.monotonic` does.
Clock = Callable[[], float]
