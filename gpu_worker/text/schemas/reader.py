"""Reads a JSON schema of any draft into a graph of subschemas, and refuses a malformed one."""

import json
import math
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urljoin

from jsonschema_specifications import REGISTRY as METASCHEMAS  # type: ignore[import-untyped]

from gpu_worker.engine.grammars.constraint import shorten
from gpu_worker.text.schemas.formats import FORMATS
from gpu_worker.text.schemas.patterns import Regex
from gpu_worker.text.schemas.scalars import is_format_possible
from gpu_worker.text.schemas.subschema import (
    DEPENDENCIES,
    IN_PLACE,
    REFERENCES,
    TYPES,
    Deadline,
    Place,
    SchemaError,
    Subschema,
)
from jobs.model.job import Json

# The validator recurses on the worker's stack, so both kinds of depth are limited.
MAX_JSON_DEPTH, MAX_IN_PLACE_DEPTH = 128, 64
KEYWORDS_BY_TYPE = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems minItems maxItems uniqueItems contains minContains maxContains"
    " unevaluatedItems",
    "object": "properties patternProperties additionalProperties required minProperties"
    " maxProperties propertyNames unevaluatedProperties dependencies dependentRequired"
    " dependentSchemas",
}
TYPE_OF_KEYWORD = {word: kind for kind, words in KEYWORDS_BY_TYPE.items() for word in words.split()}
LOOP = "its `$ref` leads back to itself without describing a value"


def read_schema(schema: Json, deadline: Deadline) -> Subschema:
    return SchemaReader(deadline).read(schema)


class SchemaReader:
    """Reads only the subschemas that the root can reach. It never opens a file or a URL."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        # Each place that could hold a schema, with its contents and its base URI.
        self._contents: dict[Place, tuple[Any, str]] = {}
        self._places_by_uri: dict[str, Place] = {"": ()}
        self._subschemas: dict[Place, Subschema] = {}
        self._unread: list[Subschema] = []
        self._regexes: dict[str, Regex] = {}

    def read(self, schema: Json) -> Subschema:
        self._index(schema, (), "", "id" if "draft-04" in str(schema.get("$schema")) else "$id")
        root = self._subschema(schema, ())
        while self._unread:
            subschema = self._unread.pop()
            self._deadline.check(subschema.place)
            self._fill(subschema)
        depths: dict[Subschema, int] = {}
        for subschema in self._subschemas.values():
            _cut_loops(subschema, (), depths)
        return root

    def _index(self, value: Any, place: Place, base: str, id_keyword: str) -> None:
        if len(place) > MAX_JSON_DEPTH:
            raise SchemaError(place[:8], f"it is nested more than {MAX_JSON_DEPTH} levels deep")
        if isinstance(value, dict):
            self._deadline.check(place)
            if isinstance(name := value.get(id_keyword), str):
                base, anchor = _join(base, name)
                self._places_by_uri.setdefault(f"{base}#{anchor}" if anchor else base, place)
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(anchor := value.get(keyword, 0), str):
                    self._places_by_uri.setdefault(f"{base}#{anchor}", place)
        if isinstance(value, dict | bool):
            self._contents[place] = value, base
        if isinstance(value, dict | list):
            for step, child in value.items() if isinstance(value, dict) else enumerate(value):
                self._index(child, (*place, str(step)), base, id_keyword)

    def _subschema(self, value: Any, place: Place) -> Subschema:
        _require(isinstance(value, dict | bool), value, place, "a schema")
        # A bare reference stands for its target, so that a long chain of them adds no depth.
        aliases: dict[Place, None] = {}
        while place not in self._subschemas and place not in aliases and _is_alias(value):
            aliases[place] = None
            place = self._resolve(value["$ref"], (*place, "$ref"))
            value, _ = self._contents[place]
        if place in aliases:
            self._subschemas[place] = Subschema({}, place, contradiction=LOOP)
        elif place not in self._subschemas:
            self._subschemas[place] = Subschema({}, place)
            self._unread.append(self._subschemas[place])
        self._subschemas |= dict.fromkeys(aliases, self._subschemas[place])
        return self._subschemas[place]

    def _resolve(self, reference: Any, place: Place) -> Place:
        _require(isinstance(reference, str), reference, place, "a string")
        uri, fragment = _join(self._contents[place[:-1]][1], reference)
        if uri not in self._places_by_uri and uri in METASCHEMAS:
            self._places_by_uri[uri] = (uri,)
            self._index(METASCHEMAS.contents(uri), (uri,), uri, "$id")
        if uri not in self._places_by_uri:
            cause = f"{_quote(reference)} is in another document, and none is ever fetched"
            raise SchemaError(place, cause)
        anchor, *steps = unquote(fragment).split("/")
        target = self._places_by_uri.get(f"{uri}#{anchor}" if anchor else uri)
        if target is not None:
            target += tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
        if target is None or target not in self._contents:
            raise SchemaError(place, f"{_quote(reference)} names no schema")
        return target

    def _fill(self, subschema: Subschema) -> None:
        place, keywords = subschema.place, subschema.keywords
        contents, _ = self._contents[place]
        if isinstance(contents, bool):
            subschema.contradiction = None if contents else "it allows no value"
            return
        types = _types(contents.get("type", list(TYPES)), (*place, "type"))
        for keyword, (written, value) in _modernize(contents).items():
            kind = TYPE_OF_KEYWORD.get(keyword)
            if kind is None or kind in types or (kind == "number" and "integer" in types):
                keywords |= self._keyword(keyword, value, (*place, written))
        if {"format", "pattern"} <= keywords.keys() and not is_format_possible(keywords):
            # zod, for one, has given a time without an offset both the format and a pattern.
            del keywords["format"]
        if contents.get("nullable") is True:
            options = [Subschema(keywords, place), Subschema({"type": ["null"]}, place)]
            subschema.keywords = {"anyOf": options}

    def _keyword(self, keyword: str, value: Any, place: Place) -> Json:
        """Return what the keyword asserts, which for an annotation is nothing."""

        def require(is_valid: bool, what: str) -> None:
            _require(is_valid, value, place, what)

        def children(read_key: Callable[[Any, Place], Any]) -> dict[Any, Subschema]:
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            places = ((key, child, (*place, str(key))) for key, child in pairs)
            return {read_key(key, at): self._subschema(child, at) for key, child, at in places}

        match keyword:
            case "type":
                return {keyword: _types(value, place)}
            case _ if keyword in REFERENCES:
                # Within one document, a dynamic reference has only one possible target.
                is_static = keyword == "$ref" or len({b for _, b in self._contents.values()}) == 1
                require(is_static, "supported in a schema of several documents")
                target = self._resolve(value, place)
                return {keyword: self._subschema(self._contents[target][0], target)}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                require(isinstance(value, list), "a list of schemas")
                return {keyword: list(children(lambda key, _: key).values())}
            case "properties" | "patternProperties":
                require(isinstance(value, dict), "an object of schemas")
                is_regex = keyword == "patternProperties"
                return {keyword: children(self._regex if is_regex else lambda key, _: key)}
            case _ if keyword in DEPENDENCIES:
                require(isinstance(value, dict), "an object")
                return {keyword: {n: self._dependency(v, (*place, n)) for n, v in value.items()}}
            case (
                "not" | "if" | "then" | "else" | "items" | "contains" | "unevaluatedItems"
                | "additionalProperties" | "propertyNames" | "unevaluatedProperties"
            ):  # fmt: skip
                return {keyword: self._subschema(value, place)}
            case "pattern":
                return {keyword: self._regex(value, place)}
            case "format":
                return {keyword: value} if isinstance(value, str) and value in FORMATS else {}
            case "required":
                return {keyword: _names(value, place)}
            case "enum":
                require(isinstance(value, list), "a list")
                return {keyword: tuple(value)}
            case "const":
                return {keyword: (value,)}
            case "uniqueItems":
                require(isinstance(value, bool), "true or false")
            case _ if TYPE_OF_KEYWORD.get(keyword) == "number":
                is_number = type(value) is int or (type(value) is float and math.isfinite(value))
                require(is_number, "a number")
                require(keyword != "multipleOf" or value > 0, "above 0")
            case _ if keyword in TYPE_OF_KEYWORD:
                require(type(value) in (int, float) and value >= 0 and value % 1 == 0, "a count")
                return {keyword: min(int(value), 2**53)}
            case _:
                return {}
        return {keyword: value}

    def _dependency(self, value: Any, place: Place) -> Subschema:
        if isinstance(value, list):
            return Subschema({"required": _names(value, place)}, place)
        return self._subschema(value, place)

    def _regex(self, source: Any, place: Place) -> Regex:
        _require(isinstance(source, str), source, place, "a string")
        if source not in self._regexes:
            self._deadline.check(place)
            try:
                self._regexes[source] = Regex(source)
            except ValueError as error:
                raise SchemaError(place, str(error)) from None
        return self._regexes[source]


def _modernize(contents: Json) -> dict[str, tuple[str, Any]]:
    """Map each keyword of draft 2020-12 to the keyword that the user wrote, and its value."""
    keywords = {keyword: (keyword, value) for keyword, value in contents.items()}
    if isinstance(contents.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords["additionalItems"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(contents.get(exclusive), bool):
            del keywords[exclusive]
            if contents[exclusive] and bound in keywords:
                keywords[exclusive] = keywords.pop(bound)
    return keywords


def _cut_loops(
    subschema: Subschema, path: tuple[Subschema, ...], depths: dict[Subschema, int]
) -> int:
    """Make each reference that closes a loop match nothing, and return the in-place depth."""
    if subschema not in depths and len(path) <= MAX_IN_PLACE_DEPTH:
        path += (subschema,)

        def cut(child: Subschema) -> Subschema:
            return Subschema({}, child.place, contradiction=LOOP) if child in path else child

        subschema.keywords |= subschema.mapped(cut, IN_PLACE)
        below = (_cut_loops(child, path, depths) for child in subschema.children(IN_PLACE))
        depths[subschema] = 1 + max(below, default=0)
    if depths.get(subschema, math.inf) > MAX_IN_PLACE_DEPTH:
        cause = f"more than {MAX_IN_PLACE_DEPTH} levels of subschemas apply to one value"
        raise SchemaError(subschema.place, cause)
    return depths[subschema]


def _is_alias(value: Any) -> bool:
    annotations = {"title", "description", "default", "$defs", "definitions", "$schema"}
    return isinstance(value, dict) and value.keys() - annotations == {"$ref"}


def _join(base: str, reference: str) -> tuple[str, str]:
    """Return the document that the reference names, and the fragment."""
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri) if uri else base, fragment
    except ValueError:
        return uri, fragment


def _types(value: Any, place: Place) -> list[str]:
    types = value if isinstance(value, list) else [value]
    _require(all(kind in TYPES for kind in types), value, place, "a type of JSON")
    return list(dict.fromkeys(types))


def _names(value: Any, place: Place) -> list[str]:
    is_valid = isinstance(value, list) and all(isinstance(name, str) for name in value)
    _require(is_valid, value, place, "a list of names")
    return list(dict.fromkeys(value))


def _require(is_valid: bool, value: Any, place: Place, what: str) -> None:
    if not is_valid:
        raise SchemaError(place, f"{_quote(value)} is not {what}")


def _quote(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False))
