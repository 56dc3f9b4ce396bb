"""Errors whose messages are written for the user."""


class SetupError(Exception):
    """The engine cannot start with this model, these options or this machine."""


class RequestError(Exception):
    """One request cannot run. The others are not affected."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
