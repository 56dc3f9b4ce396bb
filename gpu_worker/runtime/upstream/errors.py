"""What an upstream server's failure means: whether the job or the server is at fault."""

import email.utils
import math
import re
import time
from collections.abc import Mapping

from jobs.model.job import Json

MAX_MESSAGE_LENGTH = 2000
MAX_RETRY_AFTER_SECONDS = 3600
ERROR_CODE = re.compile(r"[a-z_]{1,64}")
# llama.cpp fails every running request with this 500 when together they overflow its KV cache.
KV_CACHE_FULL = "Context size has been exceeded"


class UpstreamError(Exception):
    """A request to the server gave no answer.

    `summary` completes the sentence "The upstream server…". It is shown to anyone who asks why the
    worker is unready, so it holds no address. `detail` is the server's or the network's message.
    """

    def __init__(self, summary: str, detail: str = "") -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary)
        self.summary, self.detail = summary, detail


class RequestRejected(UpstreamError):
    """The server refuses this request, and would do so again."""

    def __init__(self, status: int, detail: str, code: str) -> None:
        super().__init__(f"answered {status}", detail)
        self.status, self.code = status, code


class ServerBusy(UpstreamError):
    """The server asks for fewer requests, and perhaps for a pause of `retry_after` seconds."""

    def __init__(self, status: int, detail: str, retry_after: float) -> None:
        super().__init__(f"answered {status}", detail)
        self.retry_after = retry_after


class ServerDown(UpstreamError):
    """No request can succeed until the server, its URL or its key is put right."""


class ServerFault(UpstreamError):
    """The server failed or sent a broken reply. Either the server or the request may be why."""


def clean(message: str, key: str | None) -> str:
    """Return a short, printable line without the key, which a server or a proxy may have echoed."""
    text = (message.replace(key, "[key]") if key else message)[:MAX_MESSAGE_LENGTH]
    return "".join(c if c.isprintable() else " " for c in text).strip()


def error_for(
    status: int, headers: Mapping[str, str], body: Json | str, key: str | None
) -> UpstreamError:
    """Classify a reply that is not a success."""
    error = body.get("error") or body if isinstance(body, dict) else body
    fields: Json = error if isinstance(error, dict) else {"message": error}
    detail = clean(str(fields.get("message") or fields.get("detail") or error), key)
    if 300 <= status < 400:
        return ServerDown(f"redirects ({status}), and redirects are not followed")
    if status in (401, 407):
        # The server's message is left out, because some quote a part of the key.
        return ServerDown(f"refuses the key ({status}); check --upstream-key")
    if fields.get("type") == "insufficient_quota":
        return ServerDown(f"wants payment ({status})", detail)
    if status in (429, 503, 529):
        return ServerBusy(status, detail, _retry_after(headers))
    if (400 <= status < 500 and status != 408) or status == 501:
        names = (str(fields.get(name)) for name in ("code", "type"))
        code = next(filter(ERROR_CODE.fullmatch, names), "invalid_request_error")
        return RequestRejected(status, detail, code)
    return ServerFault(f"answered {status}", detail)


def status_of_error_in(reply: Json) -> int | None:
    """If a reply or an event holds an error despite a status of 200, return the status it means."""
    if not (error := reply.get("error") or (reply.get("object") == "error" and reply)):
        return None
    fields: Json = error if isinstance(error, dict) else {}
    if type(code := fields.get("code")) is int and code >= 400:
        return code
    # Another Headrace refuses a request in this way once its stream has sent a keep-alive.
    return 400 if fields.get("type") == "invalid_request_error" else 500


def _retry_after(headers: Mapping[str, str]) -> float:
    text = headers.get("Retry-After", "0")
    try:
        date = email.utils.parsedate_tz(text)
        seconds = email.utils.mktime_tz(date) - time.time() if date else float(text)
    except (ValueError, OverflowError):
        return 0
    return 0 if math.isnan(seconds) else min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)
