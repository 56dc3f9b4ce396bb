"""Checks values against a schema with jsonschema-rs, in bounded time."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError

from gpu_worker.engine.grammars.constraint import shorten
from gpu_worker.text.schemas.formats import FORMAT_PATTERNS
from gpu_worker.text.schemas.patterns import MAX_LENGTH, REGEX_LIMITS, Regex
from gpu_worker.text.schemas.subschema import (
    DEPENDENCIES,
    IN_PLACE,
    REFERENCES,
    Deadline,
    SchemaError,
    Subschema,
    pointer,
    values_of,
)
from jobs.model.job import Json

UNEVALUATED = {"unevaluatedProperties", "unevaluatedItems"}


@dataclass
class ValidationBudget:
    deadline: Deadline
    regexes: list[Regex]
    is_spent: bool = False


class BudgetKeyword:
    """A custom keyword that stops matching once the budget is spent.

    jsonschema-rs cannot be interrupted. So each subschema that could take long is wrapped as
    `{"if": {"budget": ...}, "then": subschema}`, and is skipped from then on. The keyword's value
    numbers the subschema's backtracking regexes. They are tried here first, since under `not` or
    `patternProperties` a regex that gives up would count as one that does not match.
    """

    def __init__(self, budget: ValidationBudget, _: Json, numbers: list[int], __: Any) -> None:
        self._budget, self._regexes = budget, [budget.regexes[n] for n in numbers]

    def validate(self, instance: Any) -> None:
        self._spend(gave_up=False)
        for regex in self._regexes:
            for text in instance if isinstance(instance, dict) else [instance]:
                errors = regex.validator.iter_errors(text)
                mismatch = jsonschema_rs.ValidationErrorKind.Pattern
                self._spend(gave_up=any(not isinstance(e.kind, mismatch) for e in errors))

    def _spend(self, *, gave_up: bool) -> None:
        self._budget.is_spent |= gave_up or self._budget.deadline.has_passed
        if self._budget.is_spent:
            raise ValueError


class SchemaValidator:
    def __init__(self, root: Subschema, deadline: Deadline) -> None:
        subschemas = root.reachable()
        # All the patterns are compiled again below, in one call that cannot be interrupted.
        regexes = set(values_of(subschemas, "pattern"))
        regexes.update(*values_of(subschemas, "patternProperties"))
        deadline.check(root.place, upcoming_seconds=sum(r.compile_seconds for r in regexes))
        self._root, self._budget = root, ValidationBudget(deadline, [])
        self._names = {each: str(number) for number, each in enumerate(subschemas)}
        self._sources = {regex.exact: regex.source for regex in values_of(subschemas, "pattern")}
        # Each union's keyword and options, by the title that its error carries.
        self._unions: dict[Any, tuple[str, list[Subschema]]] = {}
        uses = Counter([root, *(child for each in subschemas for child in each.children())])
        definitions = {}
        for subschema, name in self._names.items():
            if subschema.keywords.keys() & UNEVALUATED:
                _walk_every_path(subschema, deadline)
            definitions[name] = self._definition(subschema, is_shared=uses[subschema] > 1)
        # The document is flat, and checks `{name: value}` against the subschema of that name.
        entries = {name: self._reference(each) for each, name in self._names.items()}
        keyword: Any = partial(BudgetKeyword, self._budget)
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                {"properties": entries, "$defs": definitions},
                validate_formats=True,
                formats={
                    name: partial(_has_format, self._budget, name)
                    for name in (*FORMAT_PATTERNS, "regex")
                },
                pattern_options=REGEX_LIMITS,
                keywords={"budget": keyword},
                offline=True,
            )
        except ValueError as error:
            raise SchemaError(root.place, shorten(str(error).partition("\n")[0])) from None

    def accepts(self, value: Any, deadline: Deadline) -> bool:
        """Return whether the value matches. Raise SchemaError if that cannot be told in time."""
        self._budget.deadline, self._budget.is_spent = deadline, False
        is_valid = self._validator.is_valid({self._names[self._root]: value})
        if self._budget.is_spent:
            raise SchemaError(self._root.place, "it is too complex")
        return is_valid

    def describe_mismatch(self, value: Any, deadline: Deadline) -> str | None:
        """Return the place and the keyword that a value breaks, if they can be found in time."""
        self._budget.deadline, self._budget.is_spent = deadline, False
        error, path = self._first_error(self._root, value), list[str | int]()
        while error and not self._budget.is_spent and not deadline.has_passed:
            for step in error.instance_path[1:]:
                value = value[step]
                path.append(step)
            where = shorten(pointer(path)) or "the top level"
            negated = getattr(error.kind, "schema", None)
            if not (union := isinstance(negated, dict) and self._unions.get(negated.get("title"))):
                exact = getattr(error.kind, "pattern", "")
                message = error.message.replace(exact, self._sources.get(exact, exact))
                # This message would quote our own document.
                if error.kind.name == "not":
                    message = "the value is ruled out"
                return f"`{error.kind.name}` fails at {where}: {shorten(message)}"
            keyword, options = union
            errors = [self._first_error(o, value) for o in options if not deadline.has_passed]
            # An option with the wrong type or discriminator is not the one that the model meant.
            meant = [e for e in errors if e and e.kind.name not in ("type", "const", "enum")]
            if len(errors) == len(options) and (None in errors or len(meant) != 1):
                return f"`{keyword}` fails at {where}: {errors.count(None)} of its options match"
            error = meant[0] if meant else None
        return None

    def _first_error(self, subschema: Subschema, value: Any) -> ValidationError | None:
        try:
            self._validator.validate({self._names[subschema]: value})
        except ValidationError as error:
            return error
        return None

    def _reference(self, subschema: Subschema) -> Json | bool:
        return False if subschema.contradiction else {"$ref": f"#/$defs/{self._names[subschema]}"}

    def _definition(self, subschema: Subschema, *, is_shared: bool) -> Json | bool:
        keywords = subschema.mapped(self._reference)
        if subschema.contradiction or [] in (keywords.get(k) for k in ("anyOf", "oneOf", "type")):
            return False
        definition: Json = {}
        regexes, parts = [], keywords.pop("allOf", [])
        for keyword, value in keywords.items():
            if keyword in REFERENCES:
                parts.append(value)
            elif keyword in ("anyOf", "oneOf"):
                # A union's own error holds every option's errors, which takes exponential space.
                name = f"{keyword}-{self._names[subschema]}"
                self._unions[name] = keyword, subschema.keywords[keyword]
                parts.append({"if": {keyword: value}, "else": {"not": {"title": name}}})
            elif keyword in DEPENDENCIES:
                parts.append({"dependentSchemas": value})
            elif keyword == "pattern":
                definition[keyword] = value.exact
                regexes.append(value)
            elif keyword == "patternProperties":
                # Two patterns may have one translation, so an empty group keeps them apart.
                patterns = definition[keyword] = {}
                for regex, child in value.items():
                    patterns[regex.exact + "()" * len(patterns) * (regex.exact in patterns)] = child
                regexes += value
            elif keyword == "const":
                definition[keyword] = value[0]
            elif value != []:
                definition[keyword] = value
        if parts:
            definition["allOf"] = parts
        backtracking = [regex for regex in regexes if regex.exact != regex.relaxed]
        # Only a subschema that is reached in several ways can make the work exponential.
        if backtracking or keywords.keys() & UNEVALUATED or (is_shared and subschema.children()):
            known = self._budget.regexes
            numbers = list(range(len(known), len(known) + len(backtracking)))
            known += backtracking
            return {"if": {"budget": numbers}, "then": definition}
        return definition


def _has_format(budget: ValidationBudget, name: str, text: str) -> bool:
    """Accept what the standard does, and also the wider forms that pydantic and zod use."""
    budget.is_spent |= budget.deadline.has_passed or (name == "regex" and len(text) > MAX_LENGTH)
    if budget.is_spent:
        return False
    is_wider_form = (
        _is_python_regex(text)
        if name == "regex"
        else re.fullmatch(FORMAT_PATTERNS[name], text, re.ASCII) is not None
    )
    return is_wider_form or jsonschema_rs.is_valid({"format": name}, text, validate_formats=True)


def _is_python_regex(text: str) -> bool:
    """pydantic gives the format `regex` to a field of `re.Pattern`."""
    try:
        # The text is only parsed, since compiling a few wide classes takes seconds.
        re._parser.parse(text)  # type: ignore[attr-defined]
    except (re.error, ValueError, OverflowError, RecursionError, Warning):
        return False
    return True


def _walk_every_path(subschema: Subschema, deadline: Deadline) -> None:
    """Do, within the deadline, the work that jsonschema-rs does to compile `unevaluated...`."""
    deadline.check(subschema.place)
    for child in subschema.children(IN_PLACE):
        _walk_every_path(child, deadline)
