"""The messages of a chat conversation."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, Field, field_validator, model_validator

from jobs.model.estimate import text_for_attachment
from jobs.model.schema import Schema

TEXT_TYPES = ("text", "input_text", "output_text")
IMAGE_TYPES = ("image_url", "input_image")
# Applications keep their own fields in messages, and those are ignored. These fields are refused
# instead, because they hold something that the model is meant to see or do.
UNSUPPORTED_FIELDS = frozenset(
    {"function_call", "tool_call", "toolCalls", "prefix", "partial", "parts"}
    | {"audio", "image", "images", "files", "attachments", "documents"}
)


def _as_parts(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _require_text(cls, kind: Any) -> Any:
        if kind not in TEXT_TYPES:
            raise ValueError(f"The models take only text and images, and this part is {kind!a:.40}")
        return kind

    @model_validator(mode="before")
    @classmethod
    def _keep_type_and_text(cls, given: Any) -> Any:
        """Drop the other fields. On text, they are annotations or hints for a prompt cache."""
        if not isinstance(given, dict):
            return given
        if given.get("type") == "refusal":
            return {"type": "text", "text": given.get("refusal")}
        return {"type": given.get("type"), "text": given.get("text")}


class ImageUrl(Schema):
    # The model's own processor decides how much detail it sees.
    ignored_fields = frozenset({"detail"})

    url: str


class ImagePart(Schema):
    """An image as chat completions give it, or as the Responses API does, with a bare URL."""

    type: Literal["image_url", "input_image"]
    image_url: ImageUrl

    @model_validator(mode="before")
    @classmethod
    def _keep_type_and_url(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("file_id"):
            raise ValueError("An image cannot be given by its file_id; send a data URL")
        url = given.get("image_url")
        return {"type": given["type"], "image_url": {"url": url} if isinstance(url, str) else url}


def _validate_part(given: Any) -> Schema:
    """Validate a part as its own type alone, so that an error names a field of that type."""
    is_image = isinstance(given, ImagePart) or (
        isinstance(given, dict) and given.get("type") in IMAGE_TYPES
    )
    return (ImagePart if is_image else TextPart).model_validate(given)


Part = Annotated[TextPart | ImagePart, BeforeValidator(_validate_part)]
Content = Annotated[
    list[Part],
    FailFast(),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart | ImagePart]),
]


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_what_the_model_sees(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: given[name] for name in cls.model_fields if name in given}
        kept |= {name: given[name] for name in UNSUPPORTED_FIELDS if given.get(name)}
        # Some servers return the reasoning under this name, and clients send it back.
        if isinstance(given.get("reasoning"), str) and not given.get("reasoning_content"):
            kept["reasoning_content"] = given["reasoning"]
        if kept.get("content") is None:
            has_more = kept.get("tool_calls") or kept.get("reasoning_content")
            kept["content"] = given.get("refusal") or ("" if has_more else None)
        return kept

    @property
    def text(self) -> str:
        return self.text_with("")

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url.url for part in self.content if isinstance(part, ImagePart)]

    def text_with(self, image: str) -> str:
        """Return the text with `image` in place of each image. Adjacent texts get a line break."""
        runs = groupby(self.content, lambda part: isinstance(part, TextPart))
        return "".join(
            ("\n" if is_text else "").join(getattr(part, "text", image) for part in run)
            for is_text, run in runs
        )


def transcript(messages: list[Message]) -> str:
    return "".join([f"{m.role}: {_for_estimate(part)}" for m in messages for part in m.content])


def _for_estimate(part: TextPart | ImagePart) -> str:
    return part.text if isinstance(part, TextPart) else text_for_attachment(part.image_url.url)
