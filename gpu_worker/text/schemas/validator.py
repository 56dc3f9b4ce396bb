"""Checks values against a schema with jsonschema-rs, in bounded time."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError

from gpu_worker.engine.grammars.constraint import shorten
from gpu_worker.text.schemas.patterns import REGEX_LIMITS, Regex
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
        self._place = root.place
        self._budget = budget = ValidationBudget(deadline, [])
        deadline.check(root.place)
        subschemas = root.reachable()
        self._sources = {regex.exact: regex.source for regex in values_of(subschemas, "pattern")}
        uses = Counter([root, *(child for each in subschemas for child in each.children())])
        for subschema in subschemas:
            if subschema.keywords.keys() & UNEVALUATED:
                _walk_every_path(subschema, deadline)
        # The document is flat, so that its depth does not depend on the schema's.
        references: dict[Subschema, Any] = {
            each: False if each.contradiction else {"$ref": f"#/$defs/{n}"}
            for n, each in enumerate(subschemas)
        }
        definitions = {
            str(n): self._definition(each, references, is_shared=uses[each] > 1)
            for n, each in enumerate(subschemas)
        }
        keyword: Any = partial(BudgetKeyword, budget)
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                {"$ref": "#/$defs/0", "$defs": definitions},
                validate_formats=True,
                pattern_options=REGEX_LIMITS,
                keywords={"budget": keyword},
                offline=True,
            )
        except ValueError as error:
            raise SchemaError(root.place, shorten(str(error).partition("\n")[0])) from None

    def accepts(self, value: Any, deadline: Deadline) -> bool:
        """Return whether the value matches. Raise SchemaError if that cannot be told in time."""
        self._budget.deadline, self._budget.is_spent = deadline, False
        is_valid = self._validator.is_valid(value)
        if self._budget.is_spent:
            raise SchemaError(self._place, "it is too complex")
        return is_valid

    def describe_mismatch(self, value: Any, deadline: Deadline) -> str | None:
        """Return the place and the keyword that a value breaks, if they can be found in time."""
        self._budget.deadline, self._budget.is_spent = deadline, False
        try:
            self._validator.validate(value)
        except ValidationError as error:
            if not self._budget.is_spent:
                cause = _deepest(error)
                where = shorten(pointer(cause.instance_path)) or "the top level"
                exact = getattr(cause.kind, "pattern", "")
                message = cause.message.replace(exact, self._sources.get(exact, exact))
                return f"`{cause.kind.name}` fails at {where}: {shorten(message)}"
        return None

    def _definition(
        self, subschema: Subschema, references: dict[Subschema, Json], *, is_shared: bool
    ) -> Json | bool:
        keywords = subschema.mapped(references.__getitem__)
        if subschema.contradiction or [] in (keywords.get(k) for k in ("anyOf", "oneOf", "type")):
            return False
        definition: Json = {}
        regexes, parts = [], keywords.pop("allOf", [])
        for keyword, value in keywords.items():
            if keyword in REFERENCES:
                parts.append(value)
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


def _walk_every_path(subschema: Subschema, deadline: Deadline) -> None:
    """Do, within the deadline, the work that jsonschema-rs does to compile `unevaluated...`."""
    deadline.check(subschema.place)
    for child in subschema.children(IN_PLACE):
        _walk_every_path(child, deadline)


def _deepest(error: ValidationError) -> ValidationError:
    """Return the error of the one branch of a union that the value came closest to, if any."""
    branches = getattr(error.kind, "context", [])
    # A branch with the wrong type or discriminator is not the one that the model meant.
    meant = [
        errors[0]
        for errors in branches
        if errors and not any(e.kind.name in ("type", "const", "enum") for e in errors)
    ]
    return _deepest(meant[0]) if len(meant) == 1 and all(branches) else error
