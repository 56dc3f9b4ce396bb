"""What an endpoint's stream says, and when."""

from collections.abc import Iterable
from typing import NamedTuple

from api.errors import envelope
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json


class ServerSentEvent(NamedTuple):
    name: str | None
    data: Json | str


class StreamFormatter:
    """This one says nothing."""

    def opening(self) -> Iterable[ServerSentEvent]:
        return ()

    def delta(self, content: Json) -> Iterable[ServerSentEvent]:
        return ()

    def closing(self, job: Job) -> Iterable[ServerSentEvent]:
        return ()


def error_event(refusal: Refusal) -> ServerSentEvent:
    """The stock client raises it."""
    return ServerSentEvent("error", envelope(refusal.status, refusal.code, refusal.message))
