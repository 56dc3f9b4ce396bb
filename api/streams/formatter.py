"""The interface that turns a job's deltas (pieces of streamed output) into server-sent events."""

from collections.abc import Iterable
from typing import NamedTuple

from api.errors import envelope
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json


class ServerSentEvent(NamedTuple):
    name: str | None
    data: Json | str


class StreamFormatter:
    """Makes the events for a stream's start, for each piece of output, and for the stream's end.

    This base class makes none but `error`.
    """

    def opening(self) -> Iterable[ServerSentEvent]:
        return ()

    def delta(self, content: Json) -> Iterable[ServerSentEvent]:
        return ()

    def closing(self, job: Job) -> Iterable[ServerSentEvent]:
        return ()

    def error(self, refusal: Refusal) -> ServerSentEvent:
        """Return an `error` event, which the openai client raises as an exception."""
        return ServerSentEvent("error", self._error_fields(refusal))

    def _error_fields(self, refusal: Refusal) -> Json:
        return envelope(refusal.status, refusal.code, refusal.message)
