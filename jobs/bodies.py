"""What each endpoint takes. The API checks a body with these, and the worker reads it with them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, FailFast, Field

from jobs.policies.estimate import Estimate
from jobs.schema import Schema

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=16, fail_fast=True)
]


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _as_parts(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("Input should be a string or a list of text parts")
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class GenerationBody(Schema):
    harmless = frozenset(
        {"user", "store", "metadata", "service_tier", "safety_identifier", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"}
    )
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "n": (1,),
        "stream": (False,),
        "logit_bias": ({},),
    }

    model: str | None = None
    max_tokens: TokenCount | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: Fraction = 1.0
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 keep all tokens.")
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        StopStrings, BeforeValidator(_as_list, json_schema_input_type=str | StopStrings)
    ] = Field(default_factory=list)
    ignore_eos: bool = False

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def text(self) -> str:
        """Stands in for the prompt where there is no tokenizer."""
        raise NotImplementedError

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.text, self.token_limit)

    @property
    def is_deterministic(self) -> bool:
        return self.temperature == 0 or self.seed is not None


class TextPart(Schema):
    type: Literal["text"]
    text: str


class Message(Schema):
    # What a client sends back when it appends our own answer to the conversation.
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "tool_calls": ([],),
        "annotations": ([],),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart],
        FailFast(),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
    ]
    name: str | None = None


class ChatBody(GenerationBody):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.neutral,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def text(self) -> str:
        return "".join([f"{m.role}: {part.text}" for m in self.messages for part in m.content])


class CompletionBody(GenerationBody):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.neutral,
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
    }

    prompt: str

    @property
    def text(self) -> str:
        return self.prompt


BODIES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}
