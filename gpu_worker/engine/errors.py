"""The engine's start-up and per-request errors, whose messages are written for the user."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class SetupError(Exception):
    """The engine cannot start with this model, these options or this machine."""


class UnsupportedModel(SetupError):
    """The engine cannot run this kind of model, though another server may."""

    def __init__(self, architecture: str, reason: str) -> None:
        super().__init__(architecture, reason)

    def __str__(self) -> str:
        architecture, reason = self.args
        return (
            f"Headrace's engine cannot serve {architecture}, because {reason}. Run it on another "
            "server, and give --model NAME=URL (see docs/upstream.md)"
        )


class ProbeFailure(ValueError):
    """A model does something that the adapter cannot serve. The message follows a "because"."""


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


def as_request_error(request_id: str, error: Exception) -> RequestError:
    """Return the error that fails a request. An unexpected one is logged, and blames no caller."""
    if isinstance(error, RequestError):
        return error
    log.error("The request %s failed unexpectedly", request_id, exc_info=error)
    return RequestError("worker_error", "The engine failed on this job; its log has the cause.")


def images_not_supported() -> RequestError:
    return RequestError("images_not_supported", "This model takes only text, and no images.")


def require_prompt_fits(length: int, max_context: int, cache_tokens: int) -> None:
    """Raise RequestError unless a prompt of this length leaves room for an answer."""
    for limit, name in ((max_context, "context"), (cache_tokens, "KV cache")):
        if length >= limit:
            raise RequestError(
                "context_length_exceeded",
                f"The prompt has {length} tokens, and the {name} holds {limit} "
                "including the answer.",
            )


def require_known_tokens(tokens: Iterable[int], vocab_size: int, field: str = "prompt") -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise RequestError(
            f"invalid_{field}",
            f"The {field} has the token {highest}, and the model's last is {vocab_size - 1}.",
        )
