"""Passes a job's events on as they are stored."""

import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from itertools import count
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from api.dependencies import Service
from api.streams.follow import follow, unless_hung_up
from api.streams.formatter import ServerSentEvent, StreamFormatter, error_event
from jobs.model.errors import Refusal
from jobs.model.job import Job
from jobs.model.strict_json import to_json

KEEP_ALIVE_SECONDS = 15  # proxies close a connection that is silent for a minute
EVENT_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class EventStream(StreamingResponse):
    def __init__(
        self, text: AsyncGenerator[str], afterwards: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the latter for nginx
        super().__init__(text, headers=headers, media_type="text/event-stream")
        self._text, self._afterwards = text, afterwards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await unless_hung_up(receive, self.stream_response(send))
        finally:
            await self._text.aclose()
            if self._afterwards:
                await self._afterwards()


async def relay(
    service: Service,
    job: Job,
    formatter: StreamFormatter,
    after: int | None = None,
    finally_tell: Callable[[Job], ServerSentEvent] | None = None,
) -> AsyncGenerator[str]:
    """Events are numbered from 0, and those up to `after` are left out."""
    numbers, skipped, spoke_at = count(), -1 if after is None else after, time.monotonic()

    def written(events: Iterable[ServerSentEvent]) -> str:
        numbered = zip(events, numbers, strict=False)
        return "".join(_frame(event, number) for event, number in numbered if number > skipped)

    yield written(formatter.opening())
    try:
        async with contextlib.aclosing(follow(service, job, with_deltas=True)) as news:
            async for now, deltas, is_last in news:
                events = [event for content in deltas for event in formatter.delta(content)]
                if is_last:
                    events += [
                        *formatter.closing(now),
                        *([finally_tell(now)] if finally_tell else []),
                    ]
                if (text := written(events)) or time.monotonic() > spoke_at + KEEP_ALIVE_SECONDS:
                    spoke_at = time.monotonic()
                    yield text or ": waiting\n\n"
    except Refusal as refusal:
        yield _frame(error_event(refusal), None)  # of this reading, and no event of the job's


def _frame(event: ServerSentEvent, number: int | None) -> str:
    data = event.data if isinstance(event.data, str) else to_json(event.data)
    fields = {"id": number, "event": event.name, "data": data}
    lines = (f"{name}: {value}\n" for name, value in fields.items() if value is not None)
    return "".join(lines) + "\n"
