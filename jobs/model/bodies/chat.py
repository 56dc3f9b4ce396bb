"""The request body of /v1/chat/completions."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, field_validator, model_validator

from jobs.model.bodies.base import (
    MAX_TOP_LOGPROBS,
    Choices,
    GenerationBody,
    TokenCount,
    require_no_pattern,
)
from jobs.model.bodies.messages import Message, transcript
from jobs.model.job import Json
from jobs.model.schema import Schema

ANY_OBJECT: Json = {"type": "object"}
TOOL_MODES = ("none", "auto", "required")

FormatType = Literal["text", "json_object", "json_schema"]


class NamedSchema(Schema):
    # `strict` is ignored, because the schema is enforced with or without it.
    ignored_fields = frozenset({"name", "description", "strict"})

    schema_: Json = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Schema):
    type: FormatType
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self


class Function(Schema):
    ignored_fields = frozenset({"strict"})

    name: str = Field(min_length=1, max_length=128)
    description: str | None = None
    parameters: Json | None = None


class Tool(Schema):
    type: Literal["function"]
    function: Function


def _validate_tool_choice(given: Any) -> Any:
    match given:
        case "none" | "auto" | "required":
            return given
        case {"type": "function", "function": {"name": str()}}:
            return given
    named = '{"type": "function", "function": {"name": …}}'
    raise ValueError(f"Input should be {', '.join(TOOL_MODES)} or {named}")


class ChatBody(GenerationBody):
    ignored_fields = GenerationBody.ignored_fields - {"parallel_tool_calls"} | {"prediction"}
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.ignored_values,
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "logprobs": (False,),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    n: Choices = 1
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=128, fail_fast=True)
    tool_choice: Annotated[
        Any, PlainValidator(_validate_tool_choice, json_schema_input_type=str | Json)
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(
        default_factory=dict, description="Variables for the chat template."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_parallel_tool_calls(cls, given: Any) -> Any:
        if isinstance(given, dict) and "parallel_tool_calls" in given and not given.get("tools"):
            return {name: value for name, value in given.items() if name != "parallel_tool_calls"}
        return given

    @field_validator("top_logprobs")
    @classmethod
    def _require_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("It needs logprobs to be true")
        return count

    @field_validator("response_format", "tools")
    @classmethod
    def _forbid_pattern(cls, given: Any, info: ValidationInfo) -> Any:
        if given:
            require_no_pattern(info)
        return given

    @field_validator("tool_choice")
    @classmethod
    def _require_known_tool(cls, choice: Any, info: ValidationInfo) -> Any:
        if choice not in ("none", "auto") and not _allowed_functions(
            info.data.get("tools", []), choice
        ):
            raise ValueError("It asks for a tool that is not in tools")
        return choice

    @property
    def functions(self) -> list[Function]:
        """Return the functions that `tool_choice` allows the answer to call."""
        return _allowed_functions(self.tools, self.tool_choice)

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def json_schema(self) -> Json | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        return wanted.json_schema.schema_ if wanted.json_schema else ANY_OBJECT

    @property
    def texts(self) -> list[str]:
        tools = json.dumps([tool.model_dump() for tool in self.tools]) if self.tools else ""
        return [tools + transcript(self.messages)]


def _allowed_functions(tools: list[Tool], choice: Any) -> list[Function]:
    functions = [] if choice == "none" else [tool.function for tool in tools]
    return [f for f in functions if choice in TOOL_MODES or f.name == choice["function"]["name"]]
