"""Rewrites a schema in the few keywords that llguidance enforces without fault.

Each value in an answer must match some subschemas at once. The rewriter merges them into one
`Shape`, whose options are plain schemas of one type each. It can close an object only then, when
all of the object's properties are known.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from gpu_worker.text.schemas.branches import Branch, BranchExpander, derived, types_of
from gpu_worker.text.schemas.patterns import Regex
from gpu_worker.text.schemas.probe import json_rule, means_no_match, probe
from gpu_worker.text.schemas.scalars import (
    count_keywords,
    counts,
    listed_options,
    number_schema,
    string_schema,
)
from gpu_worker.text.schemas.shapes import Shape, write_schema
from gpu_worker.text.schemas.subschema import IN_PLACE, Deadline, Subschema, values_of
from gpu_worker.text.schemas.validator import SchemaValidator
from jobs.model.job import Json


class SchemaRewriter:
    def __init__(self, max_branches: int, deadline: Deadline) -> None:
        self._deadline = deadline
        self._expander = BranchExpander(max_branches, deadline)
        self._shapes: dict[frozenset[Subschema], Shape] = {}
        self._unfilled: list[tuple[Shape, Branch]] = []
        self._validators: dict[Subschema, SchemaValidator] = {}

    def rewrite(self, root: Subschema, *, is_arguments: bool) -> Json:
        top = Shape(root.place)
        subschemas = (root, derived({"type": ["object"]}, root)) if is_arguments else (root,)
        self._fill(top, subschemas, is_arguments=is_arguments)
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        return write_schema(top, list(self._shapes.values()), self._deadline)

    def _shape(self, subschemas: Sequence[Subschema]) -> Shape:
        """Return the shape of a value that matches all the subschemas. It is filled in later."""
        asserting = tuple(each for each in subschemas if each.keywords or each.contradiction)
        if (key := frozenset(asserting)) not in self._shapes:
            self._shapes[key] = Shape(asserting[0].place if asserting else ())
            self._unfilled.append((self._shapes[key], asserting))
        return self._shapes[key]

    def _fill(self, shape: Shape, subschemas: Branch, *, is_arguments: bool = False) -> None:
        branches = self._expander.branches(subschemas)
        for branch in branches:
            self._deadline.check(shape.place)
            if dead := next((each for each in branch if each.contradiction), None):
                shape.rule_out(dead.place, str(dead.contradiction))
            elif (values := _listed_values(branch)) is not None:
                if allowed := [v for v in values if self._accepts(subschemas, v)]:
                    shape.options += listed_options(allowed, shape.place)
                shape.rule_out(shape.place, "none of its listed values fits its other keywords")
            elif not (own := _merged(branch)):
                shape.options.append({})
            elif (
                len(branches) > 1
                and not is_arguments
                and own[0] not in subschemas
                and len(own) == 1
                and not own[0].children(IN_PLACE)
            ):
                # A model that is in many unions, as an optional field's is, is written once.
                shape.options.append({"anyOf": [self._shape(own)]})
            else:
                for kind in types_of(branch):
                    option = self._option(branch, kind, is_arguments=is_arguments)
                    if isinstance(option, str):
                        shape.rule_out(shape.place, option)
                    else:
                        shape.options += option if isinstance(option, list) else [option]

    def _accepts(self, subschemas: Sequence[Subschema], value: Any) -> bool:
        for subschema in subschemas:
            self._deadline.check(subschema.place)
            if subschema not in self._validators:
                self._validators[subschema] = SchemaValidator(subschema, self._deadline)
            if not self._validators[subschema].accepts(value, self._deadline):
                return False
        return True

    def _option(self, branch: Branch, kind: str, *, is_arguments: bool) -> Json | list[Json] | str:
        """Return the options for the branch's values of one type, or why it has none."""
        match kind:
            case "object":
                return self._object(branch, is_arguments=is_arguments)
            case "array":
                return self._array(branch)
            case "string":
                return string_schema(branch, self._deadline)
            case "integer" | "number":
                return number_schema(branch, kind, self._deadline)
        return {"type": kind}

    def _array(self, branch: Branch) -> Json | str:
        def item(index: int | None) -> list[Subschema]:
            found: list[Subschema] = []
            for each in branch:
                prefix = each.keywords.get("prefixItems", [])
                is_in_prefix = index is not None and index < len(prefix)
                found += [prefix[index]] if is_in_prefix else each.children(["items"])
            return found

        least, most = counts(branch, "Items")
        length = max(map(len, values_of(branch, "prefixItems")), default=0)
        containing = [each for each in branch if "contains" in each.keywords]
        least = max([least, *(each.keywords.get("minContains", 1) for each in containing)])
        rest = item(None) or ([] if containing else values_of(branch, "unevaluatedItems"))
        if any(values_of(branch, "uniqueItems")) and not length:
            choices = [_listed_values(each) for each in self._expander.branches(rest)]
            if None not in choices:
                most = min(most, sum(len(values or ()) for values in choices))
        if least > most:
            return f"no array has at least {least} and at most {most} items"
        prefix = [self._shape(item(index)) for index in range(min(length, most))]
        schema = {"type": "array", "prefixItems": prefix, "items": self._shape(rest)}
        return schema | count_keywords("Items", least, most)

    def _object(self, branch: Branch, *, is_arguments: bool) -> Json | str:
        least, most = counts(branch, "Properties")
        required = list(dict.fromkeys(itertools.chain(*values_of(branch, "required"))))
        if (fewest := max(least, len(required))) > most:
            return f"no object has at least {fewest} and at most {most} properties"
        names = dict.fromkeys([*_listed_names(branch), *required])
        regexes = list(dict.fromkeys(itertools.chain(*values_of(branch, "patternProperties"))))
        name_rules = values_of(branch, "propertyNames")
        unevaluated = values_of(branch, "unevaluatedProperties")
        others = values_of(branch, "additionalProperties") or unevaluated
        # An object that says which properties it has gets others only if it asks for them.
        lists = values_of((each for each in branch if not each.is_derived), "properties")
        is_listed = any(not _is_forbidden(rule) for each in lists for rule in each.values())
        is_closed = is_listed or regexes or (is_arguments and not name_rules)
        is_open = bool(others) or not is_closed or (least > len(names) and not regexes)
        is_open &= not any(each.contradiction for each in others)

        # If `propertyNames` lists the names, they become optional properties.
        name_branches = self._expander.branches(name_rules)
        choices = [_listed_values(each) for each in name_branches]
        if None not in choices and (is_open or regexes):
            values = itertools.chain(*filter(None, choices))
            names |= dict.fromkeys(name for name in values if isinstance(name, str))
            is_open, regexes = False, []
        offered = {} if is_open else self._expander.other_options(branch)
        optional = {name: [rule] for name, rule in offered.items() if name not in names}
        names |= dict.fromkeys(optional)
        properties = {}
        for name in names:
            self._deadline.check(branch[0].place)
            rules = _property(branch, name) or optional.get(name, unevaluated)
            if not self._accepts(name_rules, name):
                rules = [derived({}, name_rules[0], f"it forbids the property {name!r}")]
            properties[name] = self._shape(rules)

        patterns = {regex.relaxed: _pattern_property(branch, regex) for regex in regexes}
        if is_open or len(regexes) > 1:
            # A relaxed pattern also takes in names whose values follow other rules.
            patterns |= {regex.relaxed: [] for regex in regexes if regex.relaxed != regex.exact}
        if is_open and not regexes and (pattern := self._name_pattern(name_branches)):
            patterns, is_open = {pattern: others}, False
        schema = {
            "type": "object",
            "properties": properties,
            "required": required,
            "patternProperties": self._pattern_properties(patterns, list(names), branch[0]),
            "additionalProperties": self._shape(others) if is_open else False,
        }
        return schema | count_keywords("Properties", least, most)

    def _name_pattern(self, branches: list[Branch]) -> str | None:
        """Return one pattern for the names that `propertyNames` allows, if it limits them."""
        if len(branches) > 1:
            return None
        if isinstance(schema := string_schema(branches[0], self._deadline), str):
            return None
        for part in [schema, *schema.get("allOf", [])]:
            if "pattern" in part:
                return str(part["pattern"])
        lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
        return None if lengths == "0," else f"^(?s:.){{{lengths}}}$"

    def _pattern_properties(
        self, patterns: dict[str, list[Subschema]], names: list[str], source: Subschema
    ) -> dict[str, Shape]:
        def error(texts: Sequence[str], taken: Sequence[str] = ()) -> str:
            self._deadline.check(source.place)
            schema = {
                "type": "object",
                "properties": dict.fromkeys(taken, False),
                "patternProperties": dict.fromkeys(texts, True),
                "additionalProperties": False,
            }
            return probe(json_rule(schema), b'{"')

        # llguidance offers a further name even if the listed names use up the pattern. The answer
        # would then be stuck after its comma.
        usable = {}
        for pattern, rules in patterns.items():
            if not (fault := error([pattern], names)):
                usable[pattern] = rules
            elif not _is_exhausted(fault):
                usable = {"": []}
                break
        # llguidance needs patterns that no name matches twice.
        if len(usable) > 1 and error(list(usable)):
            options = [derived({"allOf": rules}, source) for rules in usable.values()]
            merged = "|".join(f"(?:{pattern})" for pattern in usable)
            usable = {"" if error([merged]) else merged: [derived({"anyOf": options}, source)]}
        # llguidance intersects a pattern's schema with that of each listed name that it matches.
        # That goes wrong for objects that we have closed, so such a schema is left to the check.
        return {
            pattern: self._shape([] if _matches_any(pattern, names) else rules)
            for pattern, rules in usable.items()
        }


def _matches_any(pattern: str, names: list[str]) -> bool:
    try:
        return bool(names) and any(map(Regex(pattern).validator.is_valid, names))
    except ValueError:
        # Patterns that we have merged may be too large to try.
        return True


def _listed_names(branch: Branch) -> list[str]:
    """Return the names in the order of the source, except that the outermost list keeps its own."""
    listing = [each for each in branch if "properties" in each.keywords]
    names = list(dict.fromkeys(itertools.chain(*values_of(listing, "properties"))))
    written = [each for each in listing if not each.is_derived]
    if len(listing) > 1:
        written.sort(key=lambda s: (len(s.reachable(IN_PLACE)), len(s.keywords["properties"])))
        for own in values_of(written, "properties"):
            in_order = iter(own)
            names = [next(in_order) if name in own else name for name in names]
    return names


def _is_forbidden(rule: Subschema) -> bool:
    negated = rule.keywords.get("not")
    return bool(rule.contradiction or (negated and not (negated.keywords or negated.contradiction)))


def _is_exhausted(error: str) -> bool:
    return means_no_match(error) or "doesn't satisfy the grammar" in error


def _merged(branch: Branch) -> Branch:
    """Return the subschemas of the branch that have keywords of their own."""
    return tuple(each for each in branch if each.keywords.keys() - set(IN_PLACE))


def _listed_values(branch: Branch) -> tuple[Any, ...] | None:
    """Return a list that includes each of the branch's values, if it has such a list."""
    lists = values_of(branch, "const") + values_of(branch, "enum")
    if values_of(branch, "not") and types_of(branch) == ["boolean"]:
        lists.append((True, False))
    return min(lists, key=len, default=None)


def _property(branch: Branch, name: str) -> list[Subschema]:
    """Return the subschemas that apply to the property of this name."""
    rules = []
    for each in branch:
        listed = each.keywords.get("properties", {})
        patterns = each.keywords.get("patternProperties", {})
        found = [listed[name]] if name in listed else []
        found += (rule for regex, rule in patterns.items() if regex.validator.is_valid(name))
        rules += found or values_of([each], "additionalProperties")
    return rules


def _pattern_property(branch: Branch, regex: Regex) -> list[Subschema]:
    """Return the subschemas that apply to every unlisted property that the regex matches."""
    rules = []
    for each in branch:
        if not (patterns := each.keywords.get("patternProperties")):
            rules += each.children(["additionalProperties"])
        elif regex in patterns:
            rules.append(patterns[regex])
    return rules
