"""Sends a job's output to the client as server-sent events, as the worker stores each piece."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from itertools import count
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from api.dependencies import Service
from api.errors import refusal_for_job
from api.streams.formatter import ServerSentEvent, StreamFormatter
from api.streams.updates import cancel_on_disconnect, job_updates
from jobs.model.errors import Refusal
from jobs.model.job import Job
from jobs.model.strict_json import to_json

# A stream that is silent this long sends a comment line, because many proxies close a connection
# after 30 or 60 seconds of silence.
KEEP_ALIVE_SECONDS = 10
# No blank line follows the comment. Once the openai client has seen an event id, it takes a blank
# line for the end of another event, and fails to parse that event's empty data.
KEEP_ALIVE = ": waiting\n"
EVENT_STREAM_DOCS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class EventStream(StreamingResponse):
    def __init__(
        self,
        text: AsyncGenerator[str],
        on_close: Callable[[], Awaitable[None]] | None = None,
        silent_since: float | None = None,
    ) -> None:
        # X-Accel-Buffering stops nginx from buffering the stream.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(text, headers=headers, media_type="text/event-stream")
        self._text, self._on_close = text, on_close
        self._silent_since = silent_since or time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await cancel_on_disconnect(receive, self.stream_response(send))
        finally:
            await self._text.aclose()
            if self._on_close:
                await self._on_close()

    async def stream_response(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # The comments have a task of their own, so that they go on while a database read hangs.
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async for text in self._text:
                if text:
                    await self._send_text(send, text)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body"})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            if (seconds_left := self._silent_since + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(seconds_left)
            else:
                await self._send_text(send, KEEP_ALIVE)

    async def _send_text(self, send: Send, text: str) -> None:
        self._silent_since = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


async def event_frames(
    service: Service,
    job: Job,
    formatter: StreamFormatter,
    after: int | None = None,
    final_event: Callable[[Job], ServerSentEvent] | None = None,
    *,
    needs_output: bool = False,
) -> AsyncGenerator[str]:
    """Yield the job's server-sent events as text, until the job ends.

    Event ids count from 0. Events with ids up to and including `after` are skipped, so that a
    client can resume a stream. With `needs_output`, a job that ends before any output gives only an
    `error` event, in place of the HTTP error that it is too late to send.
    """
    numbers = count()
    first_number = 0 if after is None else after + 1

    def encode(events: Iterable[ServerSentEvent]) -> str:
        numbered = zip(events, numbers, strict=False)
        return "".join(
            _frame(event, number) for event, number in numbered if number >= first_number
        )

    yield encode(formatter.opening())
    try:
        async with contextlib.aclosing(job_updates(service, job, with_deltas=True)) as updates:
            async for latest, deltas, is_last, _ in updates:
                needs_output &= not (deltas or latest.result)
                if is_last and needs_output:
                    raise refusal_for_job(latest)
                events = [event for content in deltas for event in formatter.delta(content)]
                if is_last:
                    events += formatter.closing(latest)
                    if final_event:
                        events.append(final_event(latest))
                yield encode(events)
    except Refusal as refusal:
        # This error (such as a server shutdown) is not one of the job's events, so it gets no id.
        # Otherwise a client that resumed after that id would miss a real event.
        yield _frame(formatter.error(refusal), None)


def _frame(event: ServerSentEvent, number: int | None) -> str:
    data = event.data if isinstance(event.data, str) else to_json(event.data)
    fields = {"id": number, "event": event.name, "data": data}
    lines = (f"{name}: {value}\n" for name, value in fields.items() if value is not None)
    return "".join(lines) + "\n"
