"""Turns the URL of an image into its file: a data URL always, and a web address if allowed."""

import asyncio
import base64
import binascii
import ssl
import time
from urllib.parse import unquote_to_bytes

import httpx

from gpu_worker.engine.errors import RequestError
from jobs.model.errors import Refusal, first_line
from jobs.model.limits import MAX_IMAGE_BYTES
from jobs.webhooks.connection import send_guarded
from jobs.webhooks.guard import AddressGuard

FETCH_SECONDS = 20.0  # This is for all of a job's images together.
MAX_REDIRECTS = 5
TOO_LARGE = f"The images of a request may have {MAX_IMAGE_BYTES // 2**20} MiB in all."


class ImageLoader:
    def __init__(self, guard: AddressGuard | None = None) -> None:
        """Without a guard, no image is fetched."""
        self._guard = guard
        self._tls = ssl.create_default_context() if guard else None

    def load(self, urls: list[str]) -> list[bytes]:
        files, bytes_left, deadline = [], MAX_IMAGE_BYTES, time.monotonic() + FETCH_SECONDS
        for number, url in enumerate(urls, 1):
            name, scheme = f"Image {number}", url[:10].partition(":")[0].lower()
            if scheme == "data":
                files.append(_decode(url, name))
            elif scheme in ("http", "https"):
                files.append(self._fetch_before(deadline, url, name, bytes_left))
            else:
                message = f"{name} should be a data URL, such as data:image/png;base64,…"
                raise RequestError("invalid_image", message)
            if (bytes_left := bytes_left - len(files[-1])) < 0:
                raise RequestError("invalid_image", TOO_LARGE)
        return files

    def _fetch_before(self, deadline: float, url: str, name: str, max_bytes: int) -> bytes:
        fetching = asyncio.wait_for(self._fetch(url, name, max_bytes), deadline - time.monotonic())
        try:
            return asyncio.run(fetching)
        except TimeoutError:
            message = f"The images were not fetched in {FETCH_SECONDS:g} seconds."
            raise RequestError("image_fetch_failed", message) from None

    async def _fetch(self, url: str, name: str, max_bytes: int) -> bytes:
        if not (self._guard and self._tls):
            message = f"{name} is on the web. Send a data URL, or start workers with --image-urls."
            raise RequestError("image_url_not_allowed", message)
        try:
            for _ in range(MAX_REDIRECTS + 1):
                self._guard.check_url(url, f"The URL of {name.lower()}")
                # A compressed body could unpack to any size.
                request = httpx.Request("GET", url, headers={"accept-encoding": "identity"})
                async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
                    response = await send_guarded(transport, request, self._guard, FETCH_SECONDS)
                    if response.status_code == 200:
                        return await _read(response, max_bytes)
                if not response.has_redirect_location:
                    break
                url = str(request.url.join(response.headers["location"]))
            cause = f"its server answered with the status {response.status_code}"
        except Refusal as refusal:
            raise RequestError("image_url_not_allowed", refusal.message) from None
        except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
            cause = first_line(error)[:200]
        raise RequestError("image_fetch_failed", f"{name} could not be fetched: {cause}.")


async def _read(response: httpx.Response, max_bytes: int) -> bytes:
    file = bytearray()
    async for chunk in response.aiter_raw():
        file += chunk
        if len(file) > max_bytes:
            raise RequestError("invalid_image", TOO_LARGE)
    return bytes(file)


def _decode(url: str, name: str) -> bytes:
    """The file itself says what it is, so the URL's media type is ignored."""
    header, _, payload = url.partition(",")
    file = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return file
    try:
        # Encoders differ in their line breaks, their padding and their last two letters.
        return base64.urlsafe_b64decode(file + b"==")
    except binascii.Error:
        raise RequestError("invalid_image", f"{name} is not valid base64.") from None
