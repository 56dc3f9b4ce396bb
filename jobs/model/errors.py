"""Errors whose messages are written for the user, and a helper for surviving outages."""

import errno
import logging
from types import TracebackType

log = logging.getLogger(__name__)


class Refusal(Exception):
    """The service refuses a request. `retry_after` is the seconds to wait before a retry."""

    def __init__(
        self,
        message: str,
        *,
        code: str,
        param: str | None = None,
        status: int = 400,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param
        self.status = status
        self.retry_after = retry_after


class ConfigurationError(Exception):
    """A command cannot start with the options that it was given."""


class Unavailable(Exception):
    """A dependency, such as the database or the broker, is down. The caller may retry later."""


class DatabaseUnavailable(Unavailable):
    pass


class DiskFull(DatabaseUnavailable):
    # The operating system reports a full disk and a full quota with these numbers.
    ERRNOS = errno.ENOSPC, errno.EDQUOT


class QueryFailed(Exception):
    """The database is up, but refuses a query. A table or a privilege may be missing."""


class BrokerUnavailable(Unavailable):
    pass


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Outage:
    """A context manager that suppresses `Unavailable`, and logs when an outage starts and ends.

    Each further kind of error during an outage is logged too, as it may need another remedy.
    """

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._logged: set[type[Unavailable]] = set()
        self.ongoing = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if isinstance(error, Unavailable):
            if not self.ongoing:
                self._logged.clear()
            if type(error) not in self._logged:
                self._logged.add(type(error))
                log.warning("%s is waiting. %s", self._activity, error)
            self.ongoing = True
            return True
        if error is None:
            self.end()
        return False

    def end(self) -> None:
        """Note that the dependency works. A block that runs until it fails calls this itself."""
        if self.ongoing:
            log.info("%s has resumed", self._activity)
            self.ongoing = False
