"""A clock to inject into components, so that a test decides when their polls are due."""

import time


class ManualClock:
    """Runs like `time.monotonic` until it is stopped. A test can advance it at any time."""

    def __init__(self):
        # The clock jumps forward by this much each time that it is read.
        self.seconds_per_reading = 0
        self._offset, self._stopped_at = 0, None

    def __call__(self):
        self._offset += self.seconds_per_reading
        return (self._stopped_at or time.monotonic()) + self._offset

    def stop(self):
        self._stopped_at = time.monotonic()

    def advance(self, seconds):
        self._offset += seconds
