"""Prepares each distinct schema once: its grammar rule, and the check of a finished answer."""

import json
import threading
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
from gpu_worker.text.schemas.subschema import Deadline, SchemaError, pointer, time_limit
from gpu_worker.text.schemas.validator import SchemaValidator
from jobs.model.job import Json

# Preparing a schema and checking an answer hold up other jobs, so their CPU time is limited. Real
# schemas take a fraction of these limits.
PREPARE_SECONDS, CHECK_SECONDS = 3.0, 1.0
# Descriptions make up most of a large schema, and the rule leaves them out.
MAX_SCHEMA_CHARACTERS = 4 * MAX_CHARACTERS
# Unions multiply. If the rule is too long, the next limit leaves more of them to the check.
BRANCH_LIMITS = (32, 4, 1)
# The validator recurses on the worker's stack.
MAX_ANSWER_DEPTH = 200
# What a schema holds in memory grows with the time that it took to prepare, so both are limited.
MAX_CACHED_SCHEMAS, MAX_CACHED_SECONDS = 1024, 10.0


class OutputSchema:
    """`rule` is a Lark expression for llguidance. `check` catches what the rule lets through."""

    def __init__(self, schema: Json, deadline: Deadline, *, is_arguments: bool) -> None:
        root = read_schema(schema, deadline)
        for limit in BRANCH_LIMITS:
            rewritten = SchemaRewriter(limit, deadline).rewrite(root, is_arguments=is_arguments)
            self.rule = json_rule(rewritten)
            if len(self.rule) <= MAX_CHARACTERS:
                break
        else:
            # Only a schema near the limit gets here. llguidance may still take it as it is.
            self.rule = json_rule(schema | {"type": "object"} if is_arguments else schema)
        if len(self.rule) > MAX_CHARACTERS:
            raise SchemaError((), f"its grammar has over {MAX_CHARACTERS:,} characters")
        self._validator = SchemaValidator(root, deadline)

    def check(self, text: str) -> None:
        """Raise RequestError unless the text is JSON that matches the schema."""
        try:
            # Decimals keep bounds and `multipleOf` exact.
            value = json.loads(text, parse_float=Decimal, parse_constant=_reject_constant)
        except (ValueError, ArithmeticError, RecursionError) as error:
            cause = error if isinstance(error, json.JSONDecodeError) else "it cannot be read"
            raise RequestError("schema_mismatch", f"The answer is not JSON: {cause}.") from None
        with time_limit(CHECK_SECONDS) as deadline:
            if fault := self._fault(value, text, deadline):
                raise RequestError("schema_mismatch", f"The answer {fault}.")

    def _fault(self, value: Any, text: str, deadline: Deadline) -> str | None:
        if _is_deeper(value, text, MAX_ANSWER_DEPTH):
            return f"is nested more than {MAX_ANSWER_DEPTH} levels deep"
        try:
            if self._validator.accepts(value, deadline):
                return None
            cause = self._validator.describe_mismatch(value, deadline)
        except SchemaError:
            return "takes too long to check against the schema"
        except ValueError:
            return "has half of a surrogate pair"
        return "does not match the schema" + (f": {cause}" if cause else "")


class SchemaCache:
    """Keeps the most recently used schemas, and also the reasons for which others were refused.

    Any thread may call `get`, and none waits while another prepares a schema.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, bool], tuple[OutputSchema | str, float]]
        self._entries = OrderedDict()
        self._seconds = 0.0
        self._lock = threading.Lock()

    def get(self, schema: Json, field: str, *, is_arguments: bool = False) -> OutputSchema:
        """Return the prepared schema, or raise RequestError with a place under `field`.

        A function's arguments are an object, which is `{}` if the schema names no properties.
        """
        try:
            key = json.dumps(schema, ensure_ascii=False), is_arguments
        except RecursionError:
            raise unenforceable(f"{field}: it is nested too deeply") from None
        except ValueError:
            raise unenforceable(f"{field}: it has a number with too many digits") from None
        if (length := len(key[0])) > MAX_SCHEMA_CHARACTERS:
            cause = f"it has {length:,} characters; the limit is {MAX_SCHEMA_CHARACTERS:,}"
            raise unenforceable(f"{field}: {cause}")
        if not (entry := self._entries.get(key)):
            start = time.thread_time()
            entry = _prepare(*key), time.thread_time() - start
        prepared, seconds = entry
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self._seconds += seconds
            self._entries.move_to_end(key)
            while len(self._entries) > MAX_CACHED_SCHEMAS or self._seconds > MAX_CACHED_SECONDS:
                self._seconds -= self._entries.popitem(last=False)[1][1]
        if isinstance(prepared, str):
            raise unenforceable(field + prepared)
        return prepared


def _prepare(text: str, is_arguments: bool) -> OutputSchema | str:
    try:
        with time_limit(PREPARE_SECONDS) as deadline:
            return OutputSchema(json.loads(text.encode()), deadline, is_arguments=is_arguments)
    except SchemaError as error:
        where = f" at {shorten(pointer(error.place))}" if error.place else ""
        return f"{where}: {error.cause}"
    except UnicodeEncodeError:
        return ": it has half of a surrogate pair"
    except RecursionError:
        return ": it is nested too deeply"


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
