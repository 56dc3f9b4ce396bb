"""The request bodies of /tokenize and /detokenize, which follow vLLM's."""

from typing import Self

from pydantic import Field, model_validator

from jobs.model.bodies.base import Body, TokenId
from jobs.model.bodies.conversation import Conversation, prompt_ending
from jobs.model.bodies.messages import Message
from jobs.model.bodies.tools import MAX_TOOLS, Tool, tool_use
from jobs.model.estimate import Estimate
from jobs.model.job import Json


class TokenizationBody(Body):
    @property
    def estimate(self) -> Estimate:
        return Estimate(1, prefix="")


class TokenizeBody(TokenizationBody):
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = Field(None, description="By default, only for a prompt.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _require_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("It needs either prompt or messages")
        return self

    @property
    def conversation(self) -> Conversation:
        tools = tool_use([tool.function for tool in self.tools], "auto", "", parallel=True)
        ending = prompt_ending(
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        return Conversation(self.messages or [], tools, self.chat_template_kwargs, ending)


class DetokenizeBody(TokenizationBody):
    tokens: list[TokenId] = Field(fail_fast=True)
