"""Helpers for responses in OpenAI's format: paginated lists, and timestamps in whole seconds."""

from collections.abc import Sequence
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from fastapi import Query
from pydantic import BaseModel

Item = TypeVar("Item", bound=BaseModel)
PageLimit = Annotated[int, Query(ge=1, le=100)]


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, found: Sequence[Any], limit: int) -> Self:
        """Build a page of results. Pass up to `limit + 1` items: the extra item sets `has_more`."""
        data = list(found[:limit])
        first_id, last_id = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, first_id=first_id, last_id=last_id, has_more=len(found) > limit)


def whole_seconds(time: float | None) -> int | None:
    return None if time is None else int(time)
