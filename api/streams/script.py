"""What an endpoint's stream says, and when."""

from collections.abc import Iterable
from typing import NamedTuple

from api.errors import envelope
from jobs.errors import Refusal
from jobs.job import Job, Json


class Event(NamedTuple):
    name: str | None
    data: Json | str


class Script:
    """This one says nothing."""

    def opening(self) -> Iterable[Event]:
        return ()

    def delta(self, content: Json) -> Iterable[Event]:
        return ()

    def closing(self, job: Job) -> Iterable[Event]:
        return ()


def error_event(refusal: Refusal) -> Event:
    """The stock client raises it."""
    return Event("error", envelope(refusal.status, refusal.code, refusal.message))
