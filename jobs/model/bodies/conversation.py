"""What chat completions and the Responses API share: a conversation, its tools and reasoning."""

from itertools import takewhile
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field, model_validator

from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.messages import Message, transcript
from jobs.model.bodies.tools import ToolUse
from jobs.model.job import Json
from jobs.model.schema import Schema
from jobs.model.strict_json import to_json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
# A prompt ends by opening the assistant's turn, after the last message, or inside it.
PromptEnding = Literal["new_turn", "after_message", "in_message"]
# Open models have no setting for verbosity, so it becomes an instruction.
VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answer brief.",
    "high": "Give a thorough and detailed answer.",
}


class ReasoningOptions(Schema):
    # The reasoning is returned whole, so there is no summary to choose.
    ignored_fields = frozenset({"summary", "generate_summary"})
    ignored_values: ClassVar = {"context": ("auto",), "mode": ("standard",), "exclude": (False,)}

    effort: Effort | None = None
    max_tokens: int | None = Field(
        default=None, ge=0, lt=2**31, description="It overrides `effort`."
    )
    enabled: bool | None = Field(
        default=None, description="False is the same as an `effort` of none."
    )


class Conversation(NamedTuple):
    """Everything that a chat template needs to write a prompt."""

    messages: list[Message]
    tools: ToolUse
    variables: Json
    ending: PromptEnding = "new_turn"

    @property
    def image_urls(self) -> list[str]:
        return [url for message in self.messages for url in message.image_urls]

    @property
    def has_remote_images(self) -> bool:
        return any(url[:5].lower() != "data:" for url in self.image_urls)


class ConversationBody(GenerationBody):
    ignored_fields = GenerationBody.ignored_fields - {"parallel_tool_calls"}

    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = Field(
        default_factory=dict, description="Variables for the chat template."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_parallel_tool_calls(cls, given: Any) -> Any:
        if isinstance(given, dict) and "parallel_tool_calls" in given and not given.get("tools"):
            return {name: value for name, value in given.items() if name != "parallel_tool_calls"}
        return given

    @property
    def conversation(self) -> Conversation:
        raise NotImplementedError

    @property
    def reasoning_options(self) -> ReasoningOptions:
        return self.reasoning

    @property
    def texts(self) -> list[str]:
        messages, tools, *_ = self.conversation
        described = "".join([to_json(function.model_dump()) for function in tools.offered])
        return [described + transcript(messages)]

    @property
    def may_be_cached(self) -> bool:
        # The image at a web address may change.
        return super().may_be_cached and not self.conversation.has_remote_images

    @property
    def cache_version(self) -> int:
        """Older releases let templates drop parts of any conversation but a single question."""
        messages, tools, *_ = self.conversation
        is_plain = not (tools.offered or any(m.name or len(m.content) > 1 for m in messages))
        is_question = [message.role for message in messages] in (["user"], ["system", "user"])
        return super().cache_version if is_plain and is_question else 1


def prompt_ending(*, add_generation_prompt: bool, continue_final_message: bool) -> PromptEnding:
    if continue_final_message:
        return "in_message"
    return "new_turn" if add_generation_prompt else "after_message"


def with_verbosity(messages: list[Message], verbosity: Verbosity) -> list[Message]:
    """Return the messages, with any instruction for this verbosity after their own instructions."""
    if verbosity not in VERBOSITY_INSTRUCTIONS:
        return messages
    own = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    added = Message.read({"role": "system", "content": VERBOSITY_INSTRUCTIONS[verbosity]})
    return [*own, added, *messages[len(own) :]]
