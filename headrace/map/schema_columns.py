"""The types of the columns that a JSON schema's values fill."""

import math
from typing import Any

from headrace.tables.table import ValueType
from jobs.model.job import Json

SCALARS = {"string": "string", "integer": "int64", "number": "float64", "boolean": "bool"}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# A record with any of these keywords may have fields that its `properties` do not list.
OPEN_RECORD = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "if")
# Deeper values, such as those of a schema that refers to itself, are kept as JSON.
MAX_DEPTH = 8


def resolve(schema: Any, root: Json) -> Json:
    """Follow references within the document, and look through wrappers that only add null."""
    for _ in range(MAX_DEPTH):
        match schema:
            case {"$ref": str(pointer)} if pointer.startswith("#"):
                rest = {name: each for name, each in schema.items() if name != "$ref"}
                if "properties" in rest:
                    return rest | {"allOf": [{"$ref": pointer}, *rest.get("allOf", ())]}
                target: Any = root
                for name in pointer.split("/")[1:]:
                    target = target.get(name) if isinstance(target, dict) else None
                schema = target | rest if isinstance(target, dict) else {}
            case {"anyOf": [*parts]} | {"oneOf": [*parts]} | {"allOf": [*parts]} if (
                "properties" not in schema
                and len(others := [part for part in parts if part != {"type": "null"}]) == 1
            ):
                schema = others[0]
            case _:
                return schema if isinstance(schema, dict) else {}
    return {}


def properties_of(schema: Any, root: Json, depth: int = 0) -> Json:
    """Return the schema of each property that an object has, also through `allOf`."""
    schema = resolve(schema, root) if depth < MAX_DEPTH else {}
    found = dict(schema.get("properties", {}))
    for part in schema.get("allOf", ()):
        for name, each in properties_of(part, root, depth + 1).items():
            found.setdefault(name, each)
    if not found:
        return {}
    # These properties have no one type, but still need their columns.
    branches = (
        *schema.get("anyOf", ()),
        *schema.get("oneOf", ()),
        *map(schema.get, ("then", "else")),
    )
    others = [name for part in branches for name in properties_of(part, root, depth + 1)]
    return found | {
        name: {} for name in (*others, *schema.get("required", ())) if name not in found
    }


def type_of(schema: Any, root: Json, depth: int = 0) -> ValueType:
    schema = resolve(schema, root)
    listed = [schema["const"]] if "const" in schema else schema.get("enum", [])
    named = schema.get("type") or [JSON_TYPES.get(type(value), "object") for value in listed]
    match sorted({named} if isinstance(named, str) else set(named) - {"null"}):
        case _ if depth == MAX_DEPTH:
            return None
        case ["integer", "number"]:
            return SCALARS["number"]
        case ["array"] if "prefixItems" not in schema:
            item = type_of(schema.get("items"), root, depth + 1)
            return None if item is None else [item]
        case ["object"] if schema.get("properties") and not any(map(schema.get, OPEN_RECORD)):
            fields: dict[str, ValueType] = {}
            for name, each in properties_of(schema, root).items():
                if (kind := type_of(each, root, depth + 1)) is None:
                    return None
                fields[name] = kind
            return fields
        case [name]:
            return SCALARS.get(name)
    return None


def conform(value: Any, kind: ValueType) -> Any:
    """Return a valid value as its column holds it. Raise OverflowError if it is out of range."""
    if value is None:
        return None
    if isinstance(kind, list):
        return [conform(item, kind[0]) for item in value]
    if isinstance(kind, dict):
        return {name: conform(value[name], each) for name, each in kind.items() if name in value}
    if kind == "int64" and not -(2**63) <= (value := int(value)) < 2**63:
        raise OverflowError
    if kind == "float64" and not math.isfinite(value := float(value)):
        raise OverflowError
    return value
