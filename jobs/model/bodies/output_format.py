"""The format that an answer must have, and vLLM's way to ask for one."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from jobs.model.errors import Refusal
from jobs.model.job import Json
from jobs.model.limits import Limits
from jobs.model.schema import Schema
from jobs.model.strict_json import read_object

ANY_OBJECT: Json = {"type": "object"}
MAX_FORMAT_CHARACTERS = 128 * 1024

FormatType = Literal["text", "json_object", "json_schema"]
FormatKind = Literal["json", "regex", "choice", "grammar"]
FORMAT_KINDS: tuple[FormatKind, ...] = ("json", "regex", "choice", "grammar")


def _parse_if_text(given: Any) -> Any:
    try:
        return (
            read_object(given.encode(), Limits.max_json_depth) if isinstance(given, str) else given
        )
    except Refusal:
        raise ValueError("Input should be a JSON schema, as an object or as its text") from None


Phrase = Annotated[str, Field(min_length=1, max_length=1024)]
Options = Annotated[list[Phrase], Field(min_length=1, max_length=4096, fail_fast=True)]
Regex = Annotated[str, Field(max_length=8192)]
Grammar = Annotated[str, Field(min_length=1, max_length=MAX_FORMAT_CHARACTERS)]
SchemaOrText = Annotated[Json, BeforeValidator(_parse_if_text, json_schema_input_type=Json | str)]


class OutputFormat(NamedTuple):
    kind: FormatKind
    value: Any
    field: str  # This is the request's field that gave the value, for error messages.


class StructuredOutputs(Schema):
    # These fields choose vLLM's grammar library and its spacing of JSON, which are both fixed here.
    ignored_fields = frozenset({"disable_fallback", "disable_any_whitespace", "whitespace_pattern"})
    ignored_values: ClassVar = {
        "json_object": (False,),
        "disable_additional_properties": (False, True),
    }

    json_: SchemaOrText | None = Field(None, alias="json")
    regex: Regex | None = None
    choice: Options | None = None
    grammar: Grammar | None = None
    json_object: bool = False

    @model_validator(mode="after")
    def _require_one_format(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError(f"It needs exactly one of {', '.join(FORMAT_KINDS)} and json_object")
        return self

    @property
    def format(self) -> OutputFormat:
        values = self.json_, self.regex, self.choice, self.grammar
        for kind, value in zip(FORMAT_KINDS, values, strict=True):
            if value is not None:
                return OutputFormat(kind, value, f"structured_outputs.{kind}")
        return OutputFormat("json", ANY_OBJECT, "structured_outputs.json_object")
