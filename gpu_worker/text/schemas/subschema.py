"""A schema as a graph of subschemas, and the errors that stop work on it."""

import gc
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jobs.model.job import Json

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# The subschemas under these keywords apply to the value itself, not to its items or properties.
IN_PLACE = (*REFERENCES, *DEPENDENCIES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else")

Place = tuple[str, ...]


@dataclass(eq=False, repr=False)
class Subschema:
    """The keywords of one subschema, as draft 2020-12 has them, without annotations.

    Each child is a `Subschema` too, and so is each reference and dependency. A `pattern` is a
    `Regex`, as is each key of `patternProperties`. `enum` and `const` are tuples of values.
    """

    keywords: Json
    place: Place = ()
    # If this is set, no value matches, and this is the reason.
    contradiction: str | None = None
    # A condition that we derived may name properties, but it is not the object's list of them.
    is_derived: bool = False

    def mapped(self, change: Callable[["Subschema"], Any], only: Container[str] = ()) -> Json:
        """Return the keywords, or only those given, with `change` applied to each child."""

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: change(child) for key, child in value.items()}
            if isinstance(value, list):
                return [visit(child) for child in value]
            return change(value) if isinstance(value, Subschema) else value

        return {k: visit(value) for k, value in self.keywords.items() if not only or k in only}

    def children(self, only: Container[str] = ()) -> list["Subschema"]:
        children: list[Subschema] = []
        self.mapped(children.append, only)
        return children

    def reachable(self, only: Container[str] = ()) -> list["Subschema"]:
        """Return this subschema and its descendants, each once."""
        reached, seen = [self], {self}
        for subschema in reached:
            new = dict.fromkeys(child for child in subschema.children(only) if child not in seen)
            reached += new
            seen.update(new)
        return reached


def values_of(subschemas: Iterable[Subschema], keyword: str) -> list[Any]:
    return [each.keywords[keyword] for each in subschemas if keyword in each.keywords]


def pointer(place: Iterable[str | int]) -> str:
    return "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in place)


class SchemaError(Exception):
    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(place, cause)
        self.place, self.cause = place, cause


class Deadline:
    """A limit on this thread's CPU time, which a busy machine does not use up."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    @property
    def has_passed(self) -> bool:
        return time.thread_time() > self._end

    def check(self, place: Place, *, upcoming_seconds: float = 0) -> None:
        if time.thread_time() + upcoming_seconds > self._end:
            raise SchemaError(place, "it is too complex")


@contextmanager
def time_limit(seconds: float) -> Iterator[Deadline]:
    """Yield a deadline. Garbage collection waits, since one full pass could use it all up."""
    # If another thread has turned it off, only that thread touches it, or it could stay off.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield Deadline(seconds)
    finally:
        if was_enabled:
            gc.enable()
