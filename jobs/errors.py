"""Errors whose messages are written for the user."""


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
