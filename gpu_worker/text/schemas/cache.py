"""Prepares each distinct schema once."""

import json
from functools import lru_cache

import jsonschema_rs

from gpu_worker.engine.errors import RequestError
from jobs.model.job import Json

JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class OutputSchema:
    def __init__(self, text: str, field: str, is_arguments: bool) -> None:
        schema = json.loads(text)
        try:
            self._validator = jsonschema_rs.validator_for(schema, offline=True)
        except ValueError as error:
            message = f"The output format cannot be enforced: {field}: {error}"
            raise RequestError("invalid_grammar", message) from None
        if is_arguments:
            schema = {"additionalProperties": False} | schema | {"type": "object"}
        self.rule = f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT}, ensure_ascii=False)}"

    def check(self, text: str) -> None:
        try:
            self._validator.validate(json.loads(text))
        except ValueError as error:
            message = f"The answer does not match the schema: {error}"
            raise RequestError("schema_mismatch", message) from None


class SchemaCache:
    def __init__(self) -> None:
        self._prepare = lru_cache(256)(OutputSchema)

    def get(self, schema: Json, field: str, *, is_arguments: bool = False) -> OutputSchema:
        return self._prepare(json.dumps(schema), field, is_arguments)
