"""The input items of the Responses API, and the chat messages that they stand for."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from jobs.model.bodies.messages import Content, Message
from jobs.model.job import Json
from jobs.model.schema import Schema


class InputMessage(Message):
    """A message among the items. Generated clients know it by this name."""


class FunctionCallItem(Schema):
    ignored_fields = frozenset({"id", "status", "parsed_arguments", "created_by"})
    ignored_values: ClassVar = {"caller": ({"type": "direct"},)}

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(Schema):
    ignored_fields = FunctionCallItem.ignored_fields | {"name"}
    ignored_values: ClassVar = FunctionCallItem.ignored_values

    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningPart(Schema):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(Schema):
    ignored_fields = frozenset({"id", "status", "encrypted_content"})

    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field(default_factory=list, fail_fast=True)
    summary: list[ReasoningPart] = Field(default_factory=list, fail_fast=True)


ITEM_TYPES: dict[str, type[Schema]] = {
    "message": InputMessage,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
    "reasoning": ReasoningItem,
}


def _validate_by_type(given: Any) -> Schema:
    """Validate an item as its own type alone, so that an error names a field of that type."""
    kind = (given.get("type") if isinstance(given, dict) else None) or "message"
    if not (isinstance(kind, str) and kind in ITEM_TYPES):
        raise ValueError(f"Its type should be {', '.join(ITEM_TYPES)}, and is {kind!a:.40}")
    return ITEM_TYPES[kind].model_validate(given)


AnyItem = InputMessage | FunctionCallItem | FunctionOutputItem | ReasoningItem
Item = Annotated[AnyItem, BeforeValidator(_validate_by_type)]


def as_messages(items: Iterable[AnyItem]) -> list[Message]:
    """Return the items as messages, each with all of a turn's reasoning, text and calls."""
    messages: list[Json] = []
    reasoning: list[str] = []
    for item in items:
        match item:
            case ReasoningItem():
                reasoning += [part.text for part in item.content or item.summary]
                continue
            case FunctionCallItem():
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {"name": item.name, "arguments": item.arguments}
                calls = messages[-1].setdefault("tool_calls", [])
                calls.append({"id": item.call_id, "function": function})
            case FunctionOutputItem():
                result = {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                messages.append(result)
            case InputMessage():
                messages.append(dict(item) | {"tool_calls": item.tool_calls.copy()})
        if reasoning and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"] = "\n".join(reasoning)
        reasoning = []
    return list(map(Message.read, messages))
