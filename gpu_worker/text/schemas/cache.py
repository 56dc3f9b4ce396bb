"""Prepares each distinct schema once: its grammar rule, and the check of a finished answer."""

import json
import time
from collections import OrderedDict
from decimal import Decimal
from typing import Any, NoReturn

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.compiler import MAX_CHARACTERS
from gpu_worker.engine.grammars.constraint import shorten, unenforceable
from gpu_worker.text.schemas.probe import json_rule
from gpu_worker.text.schemas.reader import read_schema
from gpu_worker.text.schemas.rewriter import SchemaRewriter
from gpu_worker.text.schemas.subschema import Deadline, SchemaError, pointer
from gpu_worker.text.schemas.validator import SchemaValidator
from jobs.model.job import Json

# The worker's loop waits for both. They are CPU time, and far more than a real schema takes.
PREPARE_SECONDS, CHECK_SECONDS = 2.0, 0.5
# Unions multiply. If the rule is too long, the next limit leaves more of them to the check.
BRANCH_LIMITS = (32, 4, 1)
MAX_ANSWER_DEPTH, MAX_DESCRIBED_DEPTH = 200, 32
# What a schema holds in memory grows with the time that it took to prepare, so both are limited.
MAX_CACHED_SCHEMAS, MAX_CACHED_SECONDS = 1024, 10.0


class OutputSchema:
    """`rule` is a Lark expression for llguidance. `check` catches what the rule lets through."""

    def __init__(self, schema: Json, *, is_arguments: bool) -> None:
        deadline = Deadline(PREPARE_SECONDS)
        root = read_schema(schema, deadline)
        for limit in BRANCH_LIMITS:
            rewritten = SchemaRewriter(limit, deadline).rewrite(root, is_arguments=is_arguments)
            self.rule = json_rule(rewritten)
            if len(self.rule) <= MAX_CHARACTERS:
                break
        else:
            raise SchemaError((), _too_long("its grammar", len(self.rule)))
        self._validator = SchemaValidator(root, deadline)

    def check(self, text: str) -> None:
        """Raise RequestError unless the text is JSON that matches the schema."""
        try:
            # Decimals keep bounds and `multipleOf` exact.
            value = json.loads(text, parse_float=Decimal, parse_constant=_reject_constant)
        except (ValueError, ArithmeticError, RecursionError) as error:
            cause = error if isinstance(error, json.JSONDecodeError) else "it cannot be read"
            raise RequestError("schema_mismatch", f"The answer is not JSON: {cause}.") from None
        deadline = Deadline(CHECK_SECONDS)
        try:
            if _is_deeper(value, text, MAX_ANSWER_DEPTH):
                raise SchemaError((), "")
            if self._validator.accepts(value, deadline):
                return
        except (SchemaError, ValueError):
            message = "The answer is too complex to be checked against the schema."
            raise RequestError("schema_mismatch", message) from None
        # The validator copies the value into each error, at every level.
        is_deep = _is_deeper(value, text, MAX_DESCRIBED_DEPTH)
        cause = None if is_deep else self._validator.describe_mismatch(value, deadline)
        message = f"The answer does not match the schema{f': {cause}' if cause else ''}."
        raise RequestError("schema_mismatch", message)


class SchemaCache:
    """Keeps the most recently used schemas, and also the reasons for which others were refused."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, bool], tuple[OutputSchema | str, float]]
        self._entries = OrderedDict()
        self._seconds = 0.0

    def get(self, schema: Json, field: str, *, is_arguments: bool = False) -> OutputSchema:
        """Return the prepared schema, or raise RequestError with a place under `field`.

        A function's arguments are an object, which is `{}` if the schema names no properties.
        """
        try:
            key = json.dumps(schema, ensure_ascii=False), is_arguments
        except RecursionError:
            raise unenforceable(f"{field}: it is nested too deeply") from None
        if len(key[0]) > MAX_CHARACTERS:
            raise unenforceable(f"{field}: {_too_long('it', len(key[0]))}")
        if key not in self._entries:
            start = time.thread_time()
            self._entries[key] = _prepare(*key), (seconds := time.thread_time() - start)
            self._seconds += seconds
        self._entries.move_to_end(key)
        prepared, _ = self._entries[key]
        while len(self._entries) > MAX_CACHED_SCHEMAS or self._seconds > MAX_CACHED_SECONDS:
            self._seconds -= self._entries.popitem(last=False)[1][1]
        if isinstance(prepared, str):
            raise unenforceable(field + prepared)
        return prepared


def _prepare(text: str, is_arguments: bool) -> OutputSchema | str:
    try:
        return OutputSchema(json.loads(text.encode()), is_arguments=is_arguments)
    except SchemaError as error:
        where = f" at {shorten(pointer(error.place))}" if error.place else ""
        return f"{where}: {error.cause}"
    except UnicodeEncodeError:
        return ": it has half of a surrogate pair"
    except RecursionError:
        return ": it is nested too deeply"


def _too_long(subject: str, length: int) -> str:
    return f"{subject} has {length:,} characters; the limit is {MAX_CHARACTERS:,}"


def _is_deeper(value: Any, text: str, depth: int) -> bool:
    level = [value] if text.count("[") + text.count("{") > depth else []
    for _ in range(depth):
        containers = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [child for container in containers for child in container]):
            return False
    return True


def _reject_constant(_: str) -> NoReturn:
    raise ValueError
