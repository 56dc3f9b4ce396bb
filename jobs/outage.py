"""Lets a loop ride out the loss of the database or the broker."""

import logging
from types import TracebackType

from jobs.errors import Unavailable

log = logging.getLogger(__name__)


class Outage:
    """A context manager that swallows `Unavailable`, and logs only when that starts and ends."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.ongoing = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if isinstance(error, Unavailable):
            if not self.ongoing:
                log.warning("%s is waiting. %s", self._activity, error)
            self.ongoing = True
            return True
        if error is None and self.ongoing:
            log.info("%s has resumed", self._activity)
            self.ongoing = False
        return False
