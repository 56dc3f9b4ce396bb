"""Errors whose messages are written for the user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """The engine cannot start with this model, these options or this machine."""


class DraftError(SetupError):
    """The draft model is at fault, and not the model."""


@contextmanager
def blaming_the_draft() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config can hold anything, and fail far from where it is read
        raise DraftError(f"Cannot use --draft-model: {error}") from error


class RequestError(Exception):
    """One request cannot run. The others are not affected."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


def require_known_tokens(tokens: Iterable[int], vocab_size: int, field: str = "prompt") -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise RequestError(
            f"invalid_{field}",
            f"The {field} has the token {highest}, and the model's last is {vocab_size - 1}.",
        )
