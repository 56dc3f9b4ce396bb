"""Helpers for responses in OpenAI's format: paginated lists, and timestamps in whole seconds."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from jobs.db.groups import PIECE_BYTES, in_pieces
from jobs.model.job import Json
from jobs.model.strict_json import to_json

Item = TypeVar("Item", bound=BaseModel)
PageLimit = Annotated[int, Query(ge=1, le=100)]
# PostgreSQL refuses text that holds a NUL.
FilterText = Annotated[str | None, Query(max_length=1024, pattern=r"^[^\x00]*$")]


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


def page_response(
    found: Iterator[Any], limit: int, dump: Callable[[Any], str] = BaseModel.model_dump_json
) -> Response:
    """Send a `Page`. Pass up to `limit + 1` items: the extra item sets `has_more`."""
    ids: list[str] = []

    def items() -> Iterator[bytes]:
        for item in islice(found, limit):
            ids.append(item.id)
            yield dump(item).encode()

    def other_fields() -> Json:
        first_id, last_id = (ids[0], ids[-1]) if ids else (None, None)
        return {"first_id": first_id, "last_id": last_id, "has_more": next(found, None) is not None}

    return list_response(items(), other_fields)


def list_response(items: Iterable[bytes], other_fields: Callable[[], Json]) -> Response:
    """Send a list of items that are JSON text, and then the fields that depend on the items.

    A large list is sent as it is read, and never cut short, because some clients take a short page
    for the last one. An error on the way breaks the connection, and leaves the JSON unfinished.
    """

    def parts() -> Iterator[bytes]:
        yield b'{"object":"list","data":['
        for number, item in enumerate(items):
            yield from (b",", item) if number else (item,)
        yield b"]," + to_json(other_fields()).removeprefix("{").encode()

    pieces = in_pieces(parts())
    # The first piece is read before the headers are sent, so that an early error has its status.
    if len(first := next(pieces)) < PIECE_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(chain([first], pieces), media_type="application/json")


def whole_seconds(time: float | None) -> int | None:
    return None if time is None else int(time)
