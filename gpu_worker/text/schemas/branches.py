"""Multiplies out a schema's unions and conditions, into branches that have neither."""

import itertools
from collections.abc import Iterator, Sequence

from gpu_worker.text.schemas.subschema import (
    DEPENDENCIES,
    IN_PLACE,
    REFERENCES,
    TYPES,
    Deadline,
    Subschema,
    values_of,
)
from jobs.model.job import Json

# A value is in a branch if it matches each subschema's own keywords, leaving aside `IN_PLACE`.
Branch = tuple[Subschema, ...]

OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in OPPOSITE_BOUNDS.items()}


class BranchExpander:
    """Finds branches that cover every value that matches. They may cover some others too."""

    def __init__(self, max_branches: int, deadline: Deadline) -> None:
        self._max_branches, self._deadline = max_branches, deadline
        # Derived subschemas are made once each, so that a recursive schema has finitely many.
        self._unions: dict[Subschema, list[list[Subschema]]] = {}
        self._negations: dict[Subschema, Subschema] = {}
        self._mentions: dict[Subschema, Subschema] = {}
        self._options: dict[Subschema, tuple[set[Subschema], dict[str, Subschema]]] = {}

    def branches(self, subschemas: Sequence[Subschema]) -> list[Branch]:
        branches: list[Branch] = [()]
        for subschema in subschemas:
            branches = self._apply(subschema, branches)
        return [tuple(reversed(dict.fromkeys(reversed(branch)))) for branch in branches]

    def other_options(self, branch: Branch) -> dict[str, Subschema]:
        """Return the properties of each `anyOf` that refines an object described outside it.

        Such an object may match several options. A bare union is a choice of one whole model.
        """
        properties: dict[str, Subschema] = {}
        for owner in branch:
            if "anyOf" in owner.keywords and not owner.is_derived:
                if owner not in self._options:
                    self._options[owner] = _contents_of_options(owner)
                inside, named = self._options[owner]
                if any(_describes_object(each) for each in branch if each not in inside):
                    properties |= named
        return properties

    def _apply(self, subschema: Subschema, branches: list[Branch]) -> list[Branch]:
        self._deadline.check(subschema.place)
        done = [branch for branch in branches if subschema in branch]
        branches = [(*branch, subschema) for branch in branches if subschema not in branch]
        if not branches:
            return done
        for keyword in subschema.keywords:
            if keyword == "properties":
                # A subschema's last position counts, so properties keep the order of the source.
                branches = [(*branch, subschema) for branch in branches]
            elif keyword == "allOf" or keyword in REFERENCES:
                for part in subschema.children([keyword]):
                    branches = self._apply(part, branches)
            elif keyword == "anyOf":
                branches = self._split(subschema, subschema.keywords[keyword], branches)
            elif keyword == "oneOf":
                branches = self._split(subschema, self._exclusive_options(subschema), branches)
        if subschema not in self._unions:
            self._unions[subschema] = list(self._conditions(subschema))
        for options in self._unions[subschema]:
            branches = self._split(subschema, options, branches)
        return done + branches

    def _split(
        self, owner: Subschema, options: list[Subschema], branches: list[Branch]
    ) -> list[Branch]:
        # A lone union makes the grammar no larger than the schema, however many options it has.
        is_lone = len(branches) == 1 and (
            self._max_branches > 1
            or (
                not any("properties" in each.keywords for each in branches[0])
                and not ("anyOf" in owner.keywords and _describes_object(owner))
            )
        )
        if not options:
            return [(*branch, derived({}, owner, "it allows no value")) for branch in branches]
        if is_lone or len(options) == 1 or len(branches) * len(options) <= self._max_branches:
            split = [branch for option in options for branch in self._apply(option, branches)]
            return list(filter(types_of, split)) or split[:1]
        return [(*branch, self._mention(owner)) for branch in branches]

    def _exclusive_options(self, owner: Subschema) -> list[Subschema]:
        """Return the options of `oneOf`, each without the others that only require properties.

        That is the usual way to say "either a or b". Other overlaps are left to the final check.
        """
        options: list[Subschema] = owner.keywords["oneOf"]
        rivals = [each for each in options if each.keywords.keys() - {"type"} == {"required"}]
        if not 0 < len(rivals) <= self._max_branches:
            return options
        return [
            derived({"allOf": [each, *(self._negation(r) for r in rivals if r is not each)]}, each)
            for each in options
        ]

    def _mention(self, owner: Subschema) -> Subschema:
        """Stand in for unions that are left to the final check, by allowing what they name."""
        if owner not in self._mentions:
            reached = owner.reachable(IN_PLACE)
            lists = values_of(reached, "properties") + values_of(reached, "required")
            properties = dict.fromkeys(itertools.chain(*lists), derived({}, owner))
            self._mentions[owner] = derived({"properties": properties}, owner)
        return self._mentions[owner]

    def _conditions(self, subschema: Subschema) -> Iterator[list[Subschema]]:
        """Yield a union for each `not`, `if` and dependency."""
        keywords = subschema.keywords
        if "not" in keywords and (options := self._complement(keywords["not"])) is not None:
            yield options
        if "if" in keywords and keywords.keys() & {"then", "else"}:
            holds = [keywords["if"], *subschema.children(["then"])]
            fails = [self._negation(keywords["if"]), *subschema.children(["else"])]
            yield [derived({"allOf": parts}, subschema) for parts in (holds, fails)]
        for keyword in DEPENDENCIES:
            for name, dependency in keywords.get(keyword, {}).items():
                present = {"type": ["object"], "required": [name], "$ref": dependency}
                yield [_without(name, subschema), derived(present, subschema)]

    def _negation(self, subschema: Subschema) -> Subschema:
        return self._negations.setdefault(subschema, derived({"not": subschema}, subschema))

    def _complement(self, subschema: Subschema) -> list[Subschema] | None:
        """Return the ways to break the subschema, or None if the grammar cannot express one."""
        if subschema.contradiction:
            return None
        ways: list[Json] = []
        for keyword, value in subschema.keywords.items():
            if keyword == "type":
                excluded = [*value, "integer"] if "number" in value else value
                ways.append({"type": [kind for kind in TYPES if kind not in excluded]})
            elif keyword == "required":
                ways += ({"type": ["object"], "$ref": _without(n, subschema)} for n in value)
            elif keyword == "properties":
                ways += (
                    {"type": ["object"], "required": [n], "properties": {n: self._negation(child)}}
                    for n, child in value.items()
                )
            elif keyword in OPPOSITE_BOUNDS:
                ways.append({"type": ["number"], OPPOSITE_BOUNDS[keyword]: value})
            elif keyword == "anyOf":
                ways.append({"allOf": [self._negation(option) for option in value]})
            elif keyword in ("allOf", "$ref"):
                ways += ({"not": part} for part in subschema.children([keyword]))
            else:
                return None
        return [derived(way, subschema) for way in ways]


def types_of(branch: Branch) -> list[str]:
    """Return the types that the whole branch allows. Every integer is also a number."""
    kinds = list(TYPES)
    for types in values_of(branch, "type"):
        kinds = [k for k in kinds if k in types or (k == "integer" and "number" in types)]
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def derived(keywords: Json, source: Subschema, contradiction: str | None = None) -> Subschema:
    return Subschema(keywords, source.place, contradiction, is_derived=True)


def _describes_object(subschema: Subschema) -> bool:
    keywords = subschema.keywords
    is_object = "object" in keywords.get("type", ()) or keywords.keys() & {"properties", "required"}
    return bool(is_object) and not subschema.is_derived


def _contents_of_options(owner: Subschema) -> tuple[set[Subschema], dict[str, Subschema]]:
    """Return the subschemas within `anyOf`, and for each name there, the values that they allow."""
    inside = derived({"anyOf": owner.keywords["anyOf"]}, owner).reachable(IN_PLACE)
    rules: dict[str, list[Subschema]] = {}
    for each in inside:
        for name, rule in each.keywords.get("properties", {}).items():
            rules.setdefault(name, []).append(rule)
        for name in each.keywords.get("required", ()):
            rules.setdefault(name, [])
    return set(inside), {n: derived({"anyOf": r} if r else {}, owner) for n, r in rules.items()}


def _without(name: str, source: Subschema) -> Subschema:
    return derived({"properties": {name: derived({}, source, "it is forbidden")}}, source)
