"""The clock that times polls and caches. Tests pass one that they can stop and advance."""

from collections.abc import Callable

# A clock returns seconds since an arbitrary start, as `time.monotonic` does.
Clock = Callable[[], float]
