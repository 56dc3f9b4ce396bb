"""The request body of /v1/chat/completions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from jobs.model.bodies.base import MAX_TOP_LOGPROBS, Choices, TokenCount, require_no_format
from jobs.model.bodies.conversation import (
    Conversation,
    ConversationBody,
    Effort,
    ReasoningOptions,
    Verbosity,
    prompt_ending,
    with_verbosity,
)
from jobs.model.bodies.messages import Message
from jobs.model.bodies.output_format import ANY_OBJECT, FormatType, OutputFormat
from jobs.model.bodies.tools import MAX_TOOLS, Tool, ToolChoice, ToolUse, tool_use
from jobs.model.job import Json
from jobs.model.schema import Schema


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


class ChatBody(ConversationBody):
    ignored_fields = ConversationBody.ignored_fields | {"prediction"}
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationBody.ignored_values,
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "logprobs": (False,),
        "echo": (False,),
        "add_special_tokens": (False,),
        "include_reasoning": (True,),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    n: Choices = 1
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    continue_final_message: bool = Field(False, description="Continue the last message's text.")
    add_generation_prompt: bool = Field(True, description="Open the assistant's turn.")

    @field_validator("top_logprobs")
    @classmethod
    def _require_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("It needs logprobs to be true")
        return count

    @field_validator("response_format", "tools")
    @classmethod
    def _forbid_other_format(cls, given: Any, info: ValidationInfo) -> Any:
        if given:
            require_no_format(info)
        return given

    @field_validator("tool_choice")
    @classmethod
    def _require_known_tool(cls, choice: Any, info: ValidationInfo) -> Any:
        _tool_use(info.data.get("tools", []), choice, parallel=True)
        return choice

    @field_validator("reasoning_effort")
    @classmethod
    def _forbid_other_effort(cls, effort: Effort, info: ValidationInfo) -> Effort:
        if info.data.get("reasoning", ReasoningOptions()).effort not in (None, effort):
            raise ValueError("It differs from reasoning.effort")
        return effort

    @field_validator("add_generation_prompt")
    @classmethod
    def _forbid_two_endings(cls, opens_turn: bool, info: ValidationInfo) -> bool:
        if opens_turn and info.data.get("continue_final_message"):
            raise ValueError("It cannot be true together with continue_final_message")
        return opens_turn

    @property
    def conversation(self) -> Conversation:
        return Conversation(
            with_verbosity(self.messages, self.verbosity),
            _tool_use(self.tools, self.tool_choice, parallel=self.parallel_tool_calls),
            self.chat_template_kwargs,
            prompt_ending(
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
            ),
        )

    @property
    def reasoning_options(self) -> ReasoningOptions:
        effort = self.reasoning_effort
        return self.reasoning.model_copy(update={"effort": effort}) if effort else self.reasoning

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
    def output_format(self) -> OutputFormat | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return super().output_format
        schema = wanted.json_schema.schema_ if wanted.json_schema else ANY_OBJECT
        return OutputFormat("json", schema, "response_format.json_schema.schema")


def _tool_use(tools: list[Tool], choice: Any, *, parallel: bool) -> ToolUse:
    functions = [tool.function for tool in tools]
    return tool_use(functions, choice, "tools[{}].function.parameters", parallel=parallel)
