"""Parses a batch's input file.

An error in the file's structure is a `ValidationFailure`, and fails the whole batch. An invalid
request body only fails its own line.
"""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from jobs.model import strict_json
from jobs.model.api_requests import normalise_endpoint
from jobs.model.bodies.base import Body
from jobs.model.catalog import Catalog
from jobs.model.job import Json
from jobs.model.limits import Limits
from jobs.model.strict_json import to_json

FORMAT_HINT = "The file must hold one JSON object a line, in UTF-8."
MAX_CUSTOM_ID_LENGTH = 1024
# After an error with one of these codes, the rest of the file is not read.
FATAL_CODES = ("too_many_requests", "line_too_long", "invalid_encoding", "input_gone")


class BatchLine(NamedTuple):
    number: int
    custom_id: str  # The id is kept as JSON text, because it may be a string or an integer.
    endpoint: str | None
    body: Json

    def read_body(self, endpoint: str, limits: Limits, catalog: Catalog, model: str | None) -> Body:
        """Check the line's body, or raise Refusal. `model` overrides the one that it names."""
        strict_json.check(self.body, ("body",), limits.max_json_depth)
        return catalog.read_body(endpoint, self.body, ("body",), model)


@dataclass(frozen=True, slots=True)
class ValidationFailure:
    line: int | None
    code: str
    message: str
    param: str | None = None

    def as_json(self) -> Json:
        return {"code": self.code, "message": self.message, "param": self.param, "line": self.line}


EMPTY = ValidationFailure(None, "empty_file", f"The file holds no request. {FORMAT_HINT}")


def duplicate_custom_id(number: int, custom_id: str, first: int) -> ValidationFailure:
    message = f"The custom_id {custom_id[:100]} is already on line {first}."
    return ValidationFailure(number, "duplicate_custom_id", message, "custom_id")


def too_many_requests(number: int | None, limits: Limits) -> ValidationFailure:
    message = f"A batch takes {limits.max_batch_requests:,} requests (--max-batch-requests)."
    return ValidationFailure(number, "too_many_requests", message)


def check_endpoint(line: BatchLine, endpoint: str) -> ValidationFailure | None:
    if line.endpoint in (None, endpoint):
        return None
    message = f"The url is {line.endpoint!r:.100}, and the batch's endpoint is {endpoint}."
    return ValidationFailure(line.number, "mismatched_endpoint", message, "url")


def read_lines(
    file: IO[bytes], limits: Limits, number: int = 0
) -> Iterator[BatchLine | ValidationFailure]:
    """Yield a parsed line or a failure for each non-blank line, from the file's position on.

    `number` is the number of lines before that position.
    """
    while raw := file.readline(limits.max_request_bytes + len(b"\r\n")):
        number += 1
        if number > limits.max_lines:
            yield too_many_requests(number, limits)
        elif len(raw) > limits.max_request_bytes < len(raw.rstrip(b"\r\n")):
            size = f"{limits.max_request_bytes:,} bytes (--max-request-bytes)"
            message = f"The line is longer than {size}. {FORMAT_HINT}"
            yield ValidationFailure(number, "line_too_long", message)
        elif item := _parse(number, raw, limits):
            yield item


def _parse(number: int, raw: bytes, limits: Limits) -> BatchLine | ValidationFailure | None:
    try:
        if not (text := raw.removeprefix(codecs.BOM_UTF8).decode().strip()):
            return None
        return _validate_line(number, json.loads(text))
    except UnicodeDecodeError:
        message = "The line is not UTF-8. Save the file as UTF-8, with one JSON object a line."
        return ValidationFailure(number, "invalid_encoding", message)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return ValidationFailure(
            number, "invalid_json_line", f"The line is not JSON: {cause}. {FORMAT_HINT}"
        )
    except ValueError:
        return ValidationFailure(
            number, "invalid_json_line", "The line holds a number of too many digits."
        )
    except RecursionError:
        too_deep = strict_json.TooDeep(limits.max_json_depth)
        return ValidationFailure(number, too_deep.code, too_deep.message)


def _validate_line(number: int, given: Any) -> BatchLine | ValidationFailure:
    if not isinstance(given, dict):
        return ValidationFailure(
            number, "invalid_json_line", f"The line is not an object. {FORMAT_HINT}"
        )
    custom_id, method, url, body = map(given.get, ("custom_id", "method", "url", "body"))
    if custom_id is None or body is None:
        name = "custom_id" if custom_id is None else "body"
        return ValidationFailure(number, "missing_required_parameter", f"{name} is required.", name)
    if type(custom_id) not in (str, int) or len(str(custom_id)) > MAX_CUSTOM_ID_LENGTH:
        wanted = f"a string of up to {MAX_CUSTOM_ID_LENGTH:,} characters, or an integer"
        return ValidationFailure(
            number, "invalid_value", f"custom_id should be {wanted}.", "custom_id"
        )
    if method is not None and str(method).strip().upper() != "POST":
        return ValidationFailure(number, "invalid_method", "method should be POST.", "method")
    if not isinstance(body, dict):
        return ValidationFailure(number, "invalid_value", "body should be an object.", "body")
    body.pop("stream", None)  # `stream` is ignored, because an output file holds whole answers.
    endpoint = None if url is None else normalise_endpoint(str(url))
    return BatchLine(number, to_json(custom_id), endpoint, body)
