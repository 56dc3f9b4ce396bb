"""The engine's start-up and per-request errors, whose messages are written for the user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """The engine cannot start with this model, these options or this machine."""


class DraftError(SetupError):
    """The draft model cannot be used, though the main model may be fine."""


@contextmanager
def as_draft_error() -> Iterator[None]:
    """Report any error inside the block as a fault of --draft-model."""
    try:
        yield
    except Exception as error:
        # A bad config value can raise any type of error, far from where the value was read.
        raise DraftError(f"Cannot use --draft-model: {error}") from error


class RequestError(Exception):
    """One request cannot run. Other requests are not affected."""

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
