"""Writes shapes out as one JSON schema, without the options that no finite value matches.

llguidance would let an answer enter such an option, and then find no token to go on with.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpu_worker.text.schemas.subschema import Deadline, Place, SchemaError
from jobs.model.job import Json

# llguidance's JSON parser has a limit on nesting, so deeper shapes go in `$defs`.
MAX_INLINE_DEPTH = 16
# llguidance lists the ways to pick one optional property, which takes quadratic space.
MAX_COUNTED_PROPERTIES = 20


@dataclass(eq=False, repr=False)
class Shape:
    """The values that may stand at one place in an answer."""

    place: Place
    # Each option is a schema for llguidance, except that its subschemas are shapes.
    options: list[Json] = field(default_factory=list)
    is_satisfiable: bool = False
    # The place and the cause of the first branch that gave no option.
    ruled_out: tuple[Place, str] | None = None

    def rule_out(self, place: Place, cause: str) -> None:
        self.ruled_out = self.ruled_out or (place, cause)


def write_schema(root: Shape, others: list[Shape], deadline: Deadline) -> Json:
    unproven = [*reversed(others), root]
    while True:
        for shape in unproven:
            deadline.check(shape.place)
            shape.is_satisfiable = any(_obstacle(option) is None for option in shape.options)
        if not any(shape.is_satisfiable for shape in unproven):
            break
        unproven = [shape for shape in unproven if not shape.is_satisfiable]
    if not root.is_satisfiable:
        place, cause = _why_unsatisfiable(root)
        raise SchemaError(place, f"no answer can match, since {cause}")
    return _written(root, deadline)


def _obstacle(option: Json) -> Shape | str | None:
    """Return what keeps the option from having a value: a part that it needs, or a reason."""
    properties, least = option.get("properties", {}), option.get("minItems", 0)
    prefix = option.get("prefixItems", [])
    needed = [properties[name] for name in option.get("required", ())] + prefix[:least]
    needed += [option["items"]] if least > len(prefix) else []
    needed += option.get("anyOf", [])
    if "minProperties" in option:
        others = [*option["patternProperties"].values(), option["additionalProperties"]]
        possible = sum(shape.is_satisfiable for shape in properties.values())
        if possible < option["minProperties"] and not any(s and s.is_satisfiable for s in others):
            return "it allows fewer properties than `minProperties`"
    return next((shape for shape in needed if not shape.is_satisfiable), None)


def _why_unsatisfiable(shape: Shape) -> tuple[Place, str]:
    seen = set()
    while shape.options:
        if shape in seen:
            return shape.place, "it must contain itself"
        seen.add(shape)
        if not isinstance(obstacle := _obstacle(shape.options[0]), Shape):
            return shape.place, str(obstacle)
        shape = obstacle
    return shape.ruled_out or (shape.place, "it allows no type of value")


def _pruned(shape: Shape) -> Json:
    """Return the shape's schema without the parts that no value matches, or that say nothing."""
    options = [_pruned_option(option) for option in shape.options if _obstacle(option) is None]
    if {} in options:
        return {}
    types = list(dict.fromkeys(each["type"] for each in options if each.keys() == {"type"}))
    options = [each for each in options if each.keys() != {"type"}]
    options += [{"type": types if len(types) > 1 else types[0]}] if types else []
    if len(options) == 1:
        return options[0]
    return {"anyOf": [part for each in options for part in each.get("anyOf", [each])]}


def _pruned_option(option: Json) -> Json:
    def subschema(shape: Shape | bool) -> Shape | bool:
        if isinstance(shape, bool) or not shape.is_satisfiable:
            return False
        return {} in shape.options or shape

    option = _mapped(option, subschema)
    if "properties" in option:
        possible = [name for name, value in option["properties"].items() if value]
        has_others = option["additionalProperties"] or any(option["patternProperties"].values())
        required, optional = len(option["required"]), len(possible) - len(option["required"])
        least, most = option.pop("minProperties", 0), option.pop("maxProperties", math.inf)
        # llguidance can count properties only in these cases. The final check covers the rest.
        can_pick_one = not has_others and not option["patternProperties"]
        can_pick_one &= optional <= MAX_COUNTED_PROPERTIES
        if most == required:
            option["properties"] = {
                n: option["properties"][n] for n in possible if n in option["required"]
            }
            option |= {"patternProperties": {}, "additionalProperties": False}
        elif least == len(possible) and not has_others:
            option["required"] = possible
        else:
            if least > required and (not optional or (can_pick_one and least == required + 1)):
                option["minProperties"] = least
            if most < math.inf and (not optional or (can_pick_one and most == required + 1)):
                option["maxProperties"] = most
    return {k: value for k, value in option.items() if value is not True and value not in ([], {})}


def _mapped(value: Any, change: Callable[[Shape], Any]) -> Any:
    """Return a copy of a schema, with `change` applied to each shape in it."""
    if isinstance(value, dict):
        return {key: _mapped(child, change) for key, child in value.items()}
    if isinstance(value, list):
        return [_mapped(child, change) for child in value]
    return change(value) if isinstance(value, Shape) else value


def _written(root: Shape, deadline: Deadline) -> Json:
    """Write each shape in place, unless it is shared or deep. Those go in `$defs`."""
    schemas: dict[Shape, Json] = {}
    # Shapes with equal schemas, such as every date's long pattern, are written as the first one.
    firsts: dict[str, Shape] = {}
    first_of: dict[Shape, Shape] = {}
    uses = Counter[Shape]()
    for shape in (reached := [root]):
        if shape not in first_of:
            deadline.check(shape.place)
            schema = _pruned(shape)
            first_of[shape] = firsts.setdefault(json.dumps(schema, default=repr), shape)
            if first_of[shape] is shape:
                schemas[shape] = schema
                _mapped(schema, reached.append)
        uses[first_of[shape]] += 1

    numbers: dict[Shape, int] = {}
    defined: list[Shape] = []

    def write(shape: Shape, depth: int) -> Any:
        shape = first_of[shape]
        is_inline = uses[shape] == 1 and depth < MAX_INLINE_DEPTH
        if is_inline or schemas[shape].keys() <= {"type"}:
            return contents(shape, depth + 1)
        if shape not in numbers:
            numbers[shape] = len(defined)
            defined.append(shape)
        return {"$ref": f"#/$defs/{numbers[shape]}"}

    def contents(shape: Shape, depth: int) -> Any:
        return _mapped(schemas[shape], lambda child: write(child, depth))

    document: Json = write(root, 0)
    definitions = {str(number): contents(shape, 0) for number, shape in enumerate(defined)}
    return document | {"$defs": definitions} if definitions else document
