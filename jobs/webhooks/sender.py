"""Makes one HTTP request that posts a signed webhook event."""

import asyncio
import base64
import contextlib
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx

from jobs.model.errors import Refusal, first_line
from jobs.model.strict_json import to_json
from jobs.webhooks.guard import AddressGuard
from jobs.webhooks.signing import signed_headers


@dataclass(frozen=True, slots=True)
class EventPayload:
    event_id: str
    event_type: str
    created_at: float
    subject_id: str

    def body(self) -> bytes:
        event = {
            "id": self.event_id,
            "object": "event",
            "type": self.event_type,
            "created_at": int(self.created_at),
            "data": {"id": self.subject_id},
        }
        return to_json(event).encode()


@dataclass(frozen=True, slots=True)
class Reply:
    status_code: int | None = None
    error: str | None = None  # The error says why no HTTP status was received.
    retry_after: float = 0


class WebhookSender:
    def __init__(self, guard: AddressGuard, timeout: float) -> None:
        self.guard = guard
        self.timeout = timeout
        self._tls = ssl.create_default_context()

    def send(self, url: str, payload: EventPayload, secrets: list[str]) -> Reply:
        body, target = payload.body(), httpx.URL(url)
        headers = signed_headers(payload.event_id, body, secrets) | {
            "host": target.netloc.decode(),
            "content-type": "application/json",
            "user-agent": "Headrace",
        }
        try:
            # `wait_for` limits the whole request. httpx's own timeout restarts at each read, so it
            # would never stop a receiver that trickles bytes.
            post = self._post(target, headers, body)
            response = asyncio.run(asyncio.wait_for(post, self.timeout))
        except Refusal as refusal:
            return Reply(error=refusal.message)
        except (TimeoutError, httpx.TimeoutException):
            return Reply(error=f"No answer in {self.timeout:g} seconds (--webhook-timeout).")
        except (OSError, httpx.HTTPError) as error:
            return Reply(error=first_line(error)[:200])
        return Reply(
            response.status_code, None, retry_after(response.headers.get("retry-after", ""))
        )

    async def _look_up(self, host: str) -> list[str]:
        # The DNS lookup gets its own thread. `asyncio.run` waits for the default executor before it
        # returns, so a hung lookup in that executor would defeat the request's timeout.
        thread = ThreadPoolExecutor(1)
        lookup = thread.submit(self.guard.addresses_for, host)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(lookup)

    async def _post(self, url: httpx.URL, headers: dict[str, str], body: bytes) -> httpx.Response:
        """Post to the host's permitted addresses in turn, until one accepts the connection.

        A bare transport follows no proxies and no redirects. The response's body is never read.
        """
        addresses = await self._look_up(url.raw_host.decode())
        if url.userinfo:
            pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            headers = headers | {"authorization": f"Basic {pair}"}
        extensions = {
            "sni_hostname": url.raw_host.decode(),
            "timeout": {"connect": self.timeout / min(len(addresses), 3)},
        }
        *first, last = (
            httpx.Request(
                "POST", url.copy_with(host=ip), headers=headers, content=body, extensions=extensions
            )
            for ip in addresses
        )
        async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
            for request in first:
                with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    return await transport.handle_async_request(request)
            return await transport.handle_async_request(last)


def retry_after(header: str) -> float:
    """Parse a Retry-After header, which holds seconds or a date, into seconds from now."""
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
