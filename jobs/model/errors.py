"""Errors whose messages are written for the user."""

import logging
from types import TracebackType


class Refusal(Exception):
    """A request that we will not carry out. Without `retry_after`, sending it again is no help."""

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
    """A command cannot start as it was asked to."""


class Unavailable(Exception):
    """Something we depend on does not answer. Nothing is lost by trying again later."""


class DatabaseUnavailable(Unavailable):
    pass


class DiskFull(DatabaseUnavailable):
    pass


class BrokerUnavailable(Unavailable):
    pass


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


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
