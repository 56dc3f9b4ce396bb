"""The request bodies of a model that runs on an upstream server.

The server judges the request, so only the fields that the queue itself acts on are checked here.
Every other field is kept as it was given.
"""

from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from jobs.model.bodies.base import Body
from jobs.model.bodies.inputs import as_list, estimate_tokens, is_input, text_for_estimate
from jobs.model.bodies.responses_as_chat import chat_request
from jobs.model.errors import Refusal
from jobs.model.estimate import Estimate, text_for_attachment
from jobs.model.job import Json
from jobs.model.schema import Metadata
from jobs.model.strict_json import Path, field_name, to_json

TOKEN_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
MAX_ESTIMATED_CHOICES = 2048


class PassThroughBody(Body):
    model_config = ConfigDict(extra="allow")

    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, given: Any) -> Any:
        """Drop nulls. Unlike `Schema._normalise`, this keeps every unknown field."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @property
    def given(self) -> Json:
        """Return the fields that this class does not declare."""
        return self.model_extra or {}

    @property
    def token_limit(self) -> int | None:
        return next(filter(None, (self._count(name) for name in TOKEN_LIMITS)), None)

    @property
    def prompts(self) -> list[str]:
        """Return text that approximates each prompt, for estimates made without a tokenizer."""
        if "messages" in self.given:
            return [_transcript(self.given)]
        return _texts(self.given.get("prompt"))

    @property
    def estimate(self) -> Estimate:
        first, *others = prompts = self.prompts
        choices = min((self._count("n") or 1) * len(prompts), MAX_ESTIMATED_CHOICES)
        tokens, prefix = Estimate.of(first, self.token_limit, choices)
        return Estimate(tokens + estimate_tokens(others), prefix)

    @property
    def is_streamed(self) -> bool:
        return self.stream

    @property
    def wants_usage_chunk(self) -> bool:
        options = self.given.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def may_be_cached(self) -> bool:
        # To llama.cpp and Ollama, a seed of -1 asks for a random one.
        is_seeded = self.given.get("seed", -1) != -1
        return (self.given.get("temperature") == 0 or is_seeded) and not self.stream

    def _count(self, name: str) -> int | None:
        value = self.given.get(name)
        return int(value) if isinstance(value, int | float) and value >= 1 else None


class PassThroughEncoderBody(PassThroughBody):
    @property
    def prompts(self) -> list[str]:
        inputs = self.given.get("input", self.given.get("documents"))
        return super().prompts if inputs is None else _texts(inputs)

    @property
    def estimate(self) -> Estimate:
        return Estimate(estimate_tokens(self.prompts), prefix="")

    @property
    def is_streamed(self) -> bool:
        return False

    @property
    def may_be_cached(self) -> bool:
        return True


class PassThroughResponseBody(PassThroughBody):
    """A request to the Responses API, which reaches the server as a chat completion."""

    background: bool = False
    metadata: Metadata = Field(default_factory=dict)

    @classmethod
    def read(cls, given: object, at: Path = ()) -> Self:
        body = super().read(given, at)
        try:
            chat_request(body.given)
        except Refusal as refusal:
            refusal.param = field_name((*at, refusal.param or "input"))
            raise
        return body

    @property
    def prompts(self) -> list[str]:
        return [_transcript(chat_request(self.given))]

    @property
    def shown_settings(self) -> Json:
        """Return the fields of the request that its response object repeats."""
        given, has_tools = self.given, bool(self.given.get("tools"))
        return {
            **{name: given.get(name) for name in ("instructions", "temperature", "top_p")},
            "previous_response_id": given.get("previous_response_id"),
            "parallel_tool_calls": given.get("parallel_tool_calls", has_tools),
            "text": {"format": {"type": "text"}} | given.get("text", {}),
            "tool_choice": given.get("tool_choice", "auto") if has_tools else "none",
            "tools": given.get("tools", []),
        }


def _texts(inputs: Any) -> list[str]:
    if not (inputs and isinstance(inputs, str | list)):
        return [""]
    return [text_for_estimate(i) if is_input(i) else to_json(i) for i in as_list(inputs)]


def _transcript(chat: Json) -> str:
    pieces = [to_json(chat["tools"])] if chat.get("tools") else []
    for message in _items(chat["messages"]):
        if isinstance(message, dict):
            pieces += f"{message.get('role')}: ", *map(_text_of, _items(message.get("content")))
            pieces += map(to_json, _items(message.get("tool_calls")))
    return "".join(pieces)


def _items(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if isinstance(text, str):
        return text
    return text_for_attachment(to_json(part))
