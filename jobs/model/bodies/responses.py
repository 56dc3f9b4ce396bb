"""The request body of /v1/responses. It supports text and function calls."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from jobs.model.bodies.base import TokenCount, require_no_format
from jobs.model.bodies.conversation import (
    Conversation,
    ConversationBody,
    Verbosity,
    with_verbosity,
)
from jobs.model.bodies.messages import Message
from jobs.model.bodies.output_format import ANY_OBJECT, FormatType, OutputFormat
from jobs.model.bodies.response_items import AnyItem, Item, as_messages
from jobs.model.bodies.tools import MAX_TOOLS, FunctionTool, ToolChoice, tool_use
from jobs.model.job import Json
from jobs.model.schema import Metadata, Schema


class TextFormat(Schema):
    type: FormatType = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None
    schema_: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("schema goes with the type json_schema, and with no other")
        return self


class TextOptions(Schema):
    format: TextFormat = TextFormat()
    verbosity: Verbosity = "medium"


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseBody(ConversationBody):
    ignored_fields = ConversationBody.ignored_fields - {"metadata"}
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationBody.ignored_values,
        # The reasoning is returned as plain text, so there is no encrypted form to include.
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Annotated[
        list[Item],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(as_items, json_schema_input_type=str | list[AnyItem]),
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    # The service fills this in when it accepts the job. See `jobs/queue/response_history.py`.
    previous_items: SkipJsonSchema[list[Item]] = Field(default_factory=list, fail_fast=True)
    max_output_tokens: TokenCount | None = None
    text: TextOptions = TextOptions()
    tools: list[FunctionTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    background: bool = False
    metadata: Metadata = Field(default_factory=dict)

    @field_validator("text", "tools")
    @classmethod
    def _forbid_other_format(cls, given: Any, info: ValidationInfo) -> Any:
        sets_format = given.format.type != "text" if isinstance(given, TextOptions) else bool(given)
        if sets_format:
            require_no_format(info)
        return given

    @field_validator("tool_choice")
    @classmethod
    def _require_known_tool(cls, choice: Any, info: ValidationInfo) -> Any:
        tool_use(info.data.get("tools", []), choice, "", parallel=True)
        return choice

    @property
    def conversation(self) -> Conversation:
        messages = as_messages([*self.previous_items, *self.input])
        if self.instructions is not None:
            messages.insert(0, Message.read({"role": "system", "content": self.instructions}))
        parallel = self.parallel_tool_calls
        return Conversation(
            with_verbosity(messages, self.text.verbosity),
            tool_use(self.tools, self.tool_choice, "tools[{}].parameters", parallel=parallel),
            self.chat_template_kwargs,
        )

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens or self.max_tokens

    @property
    def output_format(self) -> OutputFormat | None:
        if (wanted := self.text.format).type == "text":
            return super().output_format
        schema = ANY_OBJECT if wanted.schema_ is None else wanted.schema_
        return OutputFormat("json", schema, "text.format.schema")

    @property
    def shown_settings(self) -> Json:
        """Return the fields of the request that its response object repeats."""
        wanted = self.text.format
        shown = wanted.model_dump(by_alias=True) if wanted.type == "json_schema" else {}
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": shown | {"type": wanted.type}, "verbosity": self.text.verbosity},
            "parallel_tool_calls": bool(self.tools) and self.parallel_tool_calls,
            "tool_choice": self.tool_choice if self.tools else "none",
            "tools": [tool.model_dump() for tool in self.tools],
        }
