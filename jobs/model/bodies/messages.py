"""The messages of a chat conversation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, FailFast, Field, field_validator, model_validator

from jobs.model.schema import Schema

TEXT_TYPES = ("text", "input_text", "output_text")


def _as_parts(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("Input should be a string or a list of text parts")
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class TextPart(Schema):
    # These fields appear when a client sends an earlier answer back as input.
    ignored_fields = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["text", "input_text", "output_text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _require_text(cls, kind: Any) -> Any:
        if kind not in TEXT_TYPES:
            raise ValueError(f"The models take only text, and this part is {kind!a:.40}")
        return kind

    @model_validator(mode="before")
    @classmethod
    def _reduce_non_text_to_type(cls, given: Any) -> Any:
        """Drop the other fields of a non-text part, so that the error is about the part's type."""
        is_other = isinstance(given, dict) and (given.get("type") or "text") not in TEXT_TYPES
        return {"type": given["type"]} if is_other else given


class CalledFunction(Schema):
    ignored_fields = frozenset({"parsed_arguments"})

    name: str
    arguments: str


class ToolCall(Schema):
    ignored_fields = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    # These fields appear when a client appends the service's own answer to the conversation.
    ignored_fields = frozenset({"parsed"})
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {"annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[TextPart],
        FailFast(),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
    ]
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_content_of_tool_calls(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("tool_calls") and given.get("content") is None:
            return given | {"content": ""}
        return given

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.content])


def transcript(messages: list[Message]) -> str:
    return "".join([f"{m.role}: {part.text}" for m in messages for part in m.content])
