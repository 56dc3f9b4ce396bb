"""Lets a client finish sending a request that has been refused, so that it gets the refusal.

Most clients read nothing until they have sent the whole body. If the server closes a connection
that has unread data, the kernel resets it, and the client loses the response.
"""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The rest of a body is read for at most this long, and only while it keeps arriving.
LINGER_SECONDS, IDLE_SECONDS = 60, 5


def with_lingering(app: ASGIApp) -> ASGIApp:
    async def lingering_app(scope: Scope, receive: Receive, send: Send) -> None:
        has_more, is_error = True, False

        async def noting_the_end() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def ending_late(message: Message) -> None:
            nonlocal is_error
            if message["type"] == "http.response.start":
                is_error = message["status"] >= 400
            elif is_error and has_more and not message.get("more_body"):
                # The whole response is sent at once. Only its end, which may close, is put off.
                await send({**message, "more_body": True})
                await _discard_body(receive)
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, noting_the_end, ending_late)

    return lingering_app


async def _discard_body(receive: Receive) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while (await asyncio.wait_for(receive(), IDLE_SECONDS)).get("more_body"):
                pass
