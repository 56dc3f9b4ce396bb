"""The HTTP client with which commands call a running service."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import httpx

from headrace.console import one_line
from jobs.model.catalog import Catalog, ModelKind
from jobs.model.errors import ConfigurationError, DiskFull, Unavailable, first_line
from jobs.model.job import Json

TIMEOUT = httpx.Timeout(120, connect=10)
# A download is held in memory in pieces of at most this size, however long its lines are.
PIECE_BYTES = 2**18


class NotFoundError(ConfigurationError):
    """The service responded with status 404."""


class TooManyRequestsError(ConfigurationError):
    """The service responded with status 429, because of load shedding or a rate limit."""


class TooLargeError(ConfigurationError):
    """The service responded with status 413."""


ERRORS_BY_STATUS = {404: NotFoundError, 413: TooLargeError, 429: TooManyRequestsError}


class StreamedBody(io.RawIOBase):
    """Presents the body of a streamed response as a file."""

    def __init__(self, response: httpx.Response) -> None:
        self._chunks = filter(None, response.iter_bytes())
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._chunk.readinto(buffer):
            return size
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


class ServiceClient:
    def __init__(self, url: str, api_key: str | None = None, socket: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigurationError("--url should be like http://localhost:8000")
        self.is_local = socket is not None
        if api_key and not re.fullmatch("[ -~]+", api_key := api_key.strip()):
            raise ConfigurationError("--api-key has a character that no key has")
        try:
            self._http = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                transport=httpx.HTTPTransport(uds=socket, verify=False) if socket else None,
                timeout=TIMEOUT,
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise ConfigurationError(f"Cannot use --url: {error}") from error

    def get(self, path: str, **parameters: Any) -> Json:
        return self._request_json("GET", path, params=parameters)

    def post(self, path: str, body: Json) -> Json:
        return self._request_json("POST", path, content=json.dumps(body))

    def delete(self, path: str, **parameters: Any) -> Json:
        return self._request_json("DELETE", path, params=parameters)

    def upload(self, name: str, file: IO[bytes], idempotency_key: str | None) -> str:
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else None
        form = {"data": {"purpose": "batch"}, "files": {"file": (name, file)}}
        return str(self._request_json("POST", "/v1/files", headers=headers, **form)["id"])

    def create_batch(self, request: Json, idempotency_key: str) -> Json:
        headers = {"Idempotency-Key": idempotency_key}
        return self._request_json("POST", "/v1/batches", json=request, headers=headers)

    def batch(self, batch_id: str, wait: float = 0) -> Json:
        return self.get(f"/v1/batches/{batch_id}", wait=wait)

    def catalog(self) -> Catalog:
        """Return the service's models and defaults. An earlier release lists only their names."""
        models = self.get("/v1/models")["data"]
        names = [model["id"] for model in models]
        return Catalog(
            names,
            default=names[0] if len(names) == 1 else None,
            upstream=frozenset(model["id"] for model in models if model.get("upstream")),
            default_by_kind={
                ModelKind.needed_by(endpoint): model["id"]
                for model in models
                for endpoint in model.get("default_for", ())
            },
        )

    def context_length(self, model: str) -> int | None:
        """Return the most tokens of a prompt and its answer, which an upstream model hides."""
        try:
            with self._request(
                "POST", "/tokenize", json={"model": model, "prompt": ""}
            ) as response:
                return int(self._parse(response, "max_model_len")["max_model_len"])
        except ConfigurationError:
            return None

    def check_disk(self) -> None:
        """Raise DiskFull if the service is unready for that reason. Ignore any other reason."""
        try:
            with self._request("GET", "/readyz"):
                pass
        except DiskFull:
            raise
        except (ConfigurationError, Unavailable):
            pass

    def download_results(self, batch: Json, target: IO[bytes]) -> None:
        """Write the lines of a batch's output file and error file, merged in input order."""
        with contextlib.ExitStack() as responses:
            files: list[IO[bytes]] = []
            for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
                request = self._request("GET", f"/v1/files/{file_id}/content")
                body = StreamedBody(responses.enter_context(request))
                files.append(io.BufferedReader(body, PIECE_BYTES))
            target.writelines(_merge_lines(files))

    def _request_json(self, method: str, path: str, **options: Any) -> Json:
        with self._request(method, path, **options) as response:
            return self._parse(response, "object")

    @contextlib.contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.is_server_error:
                    raise _server_error(response)
                if not response.is_success:
                    error = self._parse(response, "error")["error"]
                    message = error.get("message") if isinstance(error, dict) else None
                    error_type = ERRORS_BY_STATUS.get(response.status_code, ConfigurationError)
                    raise error_type(message or f"The service answers {response.status_code}")
                yield response
        except httpx.HTTPError as error:
            where = self._http.base_url.netloc.decode()
            raise Unavailable(
                f"Cannot reach the service at {where}: {first_line(error)}"
            ) from error

    def _parse(self, response: httpx.Response, required_key: str) -> Json:
        with contextlib.suppress(TypeError, ValueError):
            if required_key in (found := dict(json.loads(response.read()))):
                return found
        raise ConfigurationError(f"--url answers {response.status_code}, and not as Headrace does")


def _server_error(response: httpx.Response) -> Unavailable:
    """Return the error for a 5xx. A proxy may have sent it, with a body of any kind."""
    text = f"The service answers {response.status_code}"
    try:
        error = json.loads(response.read())["error"]
        kind = DiskFull if error.get("code") == "disk_full" else Unavailable
        return kind(f"{text}: {one_line(error['message']).rstrip('.')}")
    except (AttributeError, KeyError, TypeError, ValueError):
        return Unavailable(text)


def _merge_lines(files: list[IO[bytes]]) -> Iterator[bytes]:
    """Yield the files' lines in order, in pieces.

    Comparing first pieces works because each line starts with its id, and ids rise in input order.
    """
    starts = {file: start for file in files if (start := file.readline(PIECE_BYTES))}
    while starts:
        file = min(starts, key=starts.__getitem__)
        yield (piece := starts.pop(file))
        while piece and not piece.endswith(b"\n"):
            yield (piece := file.readline(PIECE_BYTES))
        if start := file.readline(PIECE_BYTES):
            starts[file] = start
