"""A clock for the parts that take one, so that a test decides when their polls are due."""

import time


class ManualClock:
    """It runs like `time.monotonic` until it is stopped."""

    def __init__(self):
        self.seconds_per_reading = 0
        self._offset, self._stopped_at = 0, None

    def __call__(self):
        self._offset += self.seconds_per_reading
        return (self._stopped_at or time.monotonic()) + self._offset

    def stop(self):
        self._stopped_at = time.monotonic()

    def advance(self, seconds):
        self._offset += seconds
