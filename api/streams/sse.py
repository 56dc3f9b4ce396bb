"""Sends a job's output to the client as server-sent events, as the worker stores each piece."""

import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from itertools import count
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from api.dependencies import Service
from api.streams.formatter import ServerSentEvent, StreamFormatter, error_event
from api.streams.updates import cancel_on_disconnect, job_updates
from jobs.model.errors import Refusal
from jobs.model.job import Job
from jobs.model.strict_json import to_json

# A stream that is silent this long sends a comment line, because many proxies close a connection
# after a minute of silence.
KEEP_ALIVE_SECONDS = 15
EVENT_STREAM_DOCS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class EventStream(StreamingResponse):
    def __init__(
        self, text: AsyncGenerator[str], on_close: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        # X-Accel-Buffering stops nginx from buffering the stream.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(text, headers=headers, media_type="text/event-stream")
        self._text, self._on_close = text, on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await cancel_on_disconnect(receive, self.stream_response(send))
        finally:
            await self._text.aclose()
            if self._on_close:
                await self._on_close()


async def event_frames(
    service: Service,
    job: Job,
    formatter: StreamFormatter,
    after: int | None = None,
    final_event: Callable[[Job], ServerSentEvent] | None = None,
) -> AsyncGenerator[str]:
    """Yield the job's server-sent events as text, until the job ends.

    Event ids count from 0. Events with ids up to and including `after` are skipped, so that a
    client can resume a stream.
    """
    numbers, skipped, sent_at = count(), -1 if after is None else after, time.monotonic()

    def encode(events: Iterable[ServerSentEvent]) -> str:
        numbered = zip(events, numbers, strict=False)
        return "".join(_frame(event, number) for event, number in numbered if number > skipped)

    yield encode(formatter.opening())
    try:
        async with contextlib.aclosing(job_updates(service, job, with_deltas=True)) as updates:
            async for latest, deltas, is_last in updates:
                events = [event for content in deltas for event in formatter.delta(content)]
                if is_last:
                    events += [
                        *formatter.closing(latest),
                        *([final_event(latest)] if final_event else []),
                    ]
                if (text := encode(events)) or time.monotonic() > sent_at + KEEP_ALIVE_SECONDS:
                    sent_at = time.monotonic()
                    yield text or ": waiting\n\n"
    except Refusal as refusal:
        # This error (such as a server shutdown) is not one of the job's events, so it gets no id.
        # Otherwise a client that resumed after that id would miss a real event.
        yield _frame(error_event(refusal), None)


def _frame(event: ServerSentEvent, number: int | None) -> str:
    data = event.data if isinstance(event.data, str) else to_json(event.data)
    fields = {"id": number, "event": event.name, "data": data}
    lines = (f"{name}: {value}\n" for name, value in fields.items() if value is not None)
    return "".join(lines) + "\n"
