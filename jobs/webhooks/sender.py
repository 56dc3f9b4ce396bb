"""Makes one HTTP request that posts a signed webhook event."""

import asyncio
import ssl
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx

from jobs.model.errors import Refusal, first_line
from jobs.model.strict_json import to_json
from jobs.webhooks.connection import send_guarded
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

    @property
    def succeeded(self) -> bool:
        return 200 <= (self.status_code or 0) < 300


class WebhookSender:
    def __init__(self, guard: AddressGuard, timeout: float) -> None:
        self.guard = guard
        self.timeout = timeout
        self._tls = ssl.create_default_context()

    def send(self, url: str, payload: EventPayload, secrets: list[str]) -> Reply:
        body = payload.body()
        headers = signed_headers(payload.event_id, body, secrets)
        headers |= {"content-type": "application/json"}
        try:
            # `wait_for` limits the whole request. httpx's own timeout restarts at each read, so it
            # would never stop a receiver that trickles bytes.
            post = self._post(httpx.Request("POST", url, headers=headers, content=body))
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

    async def _post(self, request: httpx.Request) -> httpx.Response:
        async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
            return await send_guarded(transport, request, self.guard, self.timeout)


def retry_after(header: str) -> float:
    """Parse a Retry-After header, which holds seconds or a date, into seconds from now."""
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
