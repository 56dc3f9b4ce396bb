"""Sends an HTTP request to an address that the guard has permitted, and to no other."""

import asyncio
import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx

from jobs.webhooks.guard import AddressGuard


async def send_guarded(
    transport: httpx.AsyncHTTPTransport, request: httpx.Request, guard: AddressGuard, timeout: float
) -> httpx.Response:
    """Try the host's permitted addresses in turn, until one accepts the connection.

    A bare transport follows no proxies and no redirects. The response's body has yet to be read.
    """
    url, headers = request.url, request.headers.copy()
    addresses = await _look_up(guard, url.raw_host.decode())
    headers["user-agent"] = "Headrace"
    if url.userinfo:
        pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers["authorization"] = f"Basic {pair}"
    extensions = {
        "sni_hostname": url.raw_host.decode(),
        "timeout": {"connect": timeout / min(len(addresses), 3)},
    }
    *first, last = (
        httpx.Request(
            request.method,
            url.copy_with(host=ip),
            headers=headers,
            content=request.content,
            extensions=extensions,
        )
        for ip in addresses
    )
    for attempt in first:
        with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await transport.handle_async_request(attempt)
    return await transport.handle_async_request(last)


async def _look_up(guard: AddressGuard, host: str) -> list[str]:
    # The DNS lookup gets its own thread. `asyncio.run` waits for the default executor before it
    # returns, so a hung lookup in that executor would defeat the request's timeout.
    thread = ThreadPoolExecutor(1)
    lookup = thread.submit(guard.addresses_for, host)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(lookup)
