"""Parses a file upload as it arrives. FastAPI's own parser would spool the file to disk first."""

from collections.abc import AsyncIterator

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from jobs.model.errors import Refusal
from jobs.model.job import Json

MAX_NON_FILE_BYTES = 64 * 1024


class FileForm:
    def __init__(
        self,
        request: Request,
        max_file_bytes: int,
        file_field: str = "file",
        limit_name: str = "--max-file-bytes",
    ) -> None:
        """Read a form whose file is in `file_field`. A refusal of its size names `limit_name`."""
        self.filename = ""
        self._request = request
        self._max_file_bytes = max_file_bytes
        self._file_field = file_field
        self._limit_name = limit_name
        self._values: dict[str, bytearray] = {}
        self._part = self._header_name = self._header_value = bytearray()
        self._content = bytearray()
        self._is_complete = False
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise _malformed(f"send it as multipart/form-data, with the content in {file_field}")
        self._boundary = options[b"boundary"]
        # The file has at least this many bytes, if the request has declared its length.
        self.min_bytes = max(0, int(request.headers.get("content-length", 0)) - MAX_NON_FILE_BYTES)
        self._check_size(self.min_bytes)

    @property
    def fields(self) -> Json:
        """Return the form fields parsed so far. A field named `a[b]` becomes `{"a": {"b": …}}`."""
        found: Json = {}
        for name, value in sorted(self._values.items()):
            outer, bracket, inner = name.removesuffix("]").partition("[")
            if bracket and isinstance(found.setdefault(outer, {}), dict):
                found[outer][inner] = value.decode(errors="replace")
            elif name != self._file_field:
                found[name] = value.decode(errors="replace")
        return found

    async def chunks(self, size: int) -> AsyncIterator[bytes]:
        """Yield the file's content in chunks of `size` bytes. The last chunk may be shorter."""
        received = yielded = 0
        try:
            parser = self._parser()
            async for data in self._request.stream():
                parser.write(data)
                received, file_bytes = received + len(data), yielded + len(self._content)
                self._check_size(file_bytes)
                if received - file_bytes > MAX_NON_FILE_BYTES:
                    raise _malformed(f"the content must be in a field named {self._file_field}")
                while len(self._content) >= size:
                    yield bytes(self._content[:size])
                    del self._content[:size]
                    yielded += size
        except FormParserError as error:
            raise _malformed(str(error)) from None
        if not self._is_complete:
            raise _malformed("it ends before its last boundary")
        if (name := self._file_field) not in self._values:
            raise Refusal(f"{name} is required.", code="missing_required_parameter", param=name)
        if self._content:
            yield bytes(self._content)

    def _parser(self) -> MultipartParser:
        return MultipartParser(
            self._boundary,
            {
                "on_header_begin": self._begin_header,
                "on_header_field": lambda data, i, j: self._header_name.extend(data[i:j]),
                "on_header_value": lambda data, i, j: self._header_value.extend(data[i:j]),
                "on_header_end": self._end_header,
                "on_part_begin": lambda: setattr(self, "_part", bytearray()),
                "on_part_data": lambda data, i, j: self._part.extend(data[i:j]),
                "on_end": lambda: setattr(self, "_is_complete", True),
            },
        )

    def _begin_header(self) -> None:
        self._header_name, self._header_value = bytearray(), bytearray()

    def _end_header(self) -> None:
        if self._header_name.lower() != b"content-disposition":
            return
        _, options = parse_options_header(bytes(self._header_value))
        name = options.get(b"name", b"").decode(errors="replace")
        if name in self._values:
            raise _malformed(f"it has the field {name[:64]!r} twice")
        if name == self._file_field:
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")
            self._part = self._content
        self._values[name] = bytearray() if name == self._file_field else self._part

    def _check_size(self, size: int) -> None:
        if size > self._max_file_bytes:
            raise Refusal(
                f"The file is larger than {self._max_file_bytes:,} bytes ({self._limit_name}).",
                code="file_too_large",
                param=self._file_field,
                status=413,
            )


def _malformed(cause: str) -> Refusal:
    return Refusal(f"The form cannot be read: {cause}.", code="invalid_form")
