"""The base classes of all request bodies, and of the bodies that ask for generated text."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from jobs.model.bodies.output_format import (
    MAX_FORMAT_CHARACTERS,
    FormatKind,
    Grammar,
    Options,
    OutputFormat,
    Phrase,
    Regex,
    SchemaOrText,
    StructuredOutputs,
)
from jobs.model.estimate import Estimate
from jobs.model.schema import Schema

MAX_TOP_LOGPROBS = 20

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
Choices = Annotated[int, Field(ge=1, le=128)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
StopStrings = Annotated[list[Phrase], Field(max_length=16, fail_fast=True)]
TokenKey = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]

# Each of these fields sets the answer's format, of the given kind. The `guided_` names are vLLM's.
FORMAT_FIELDS: dict[str, FormatKind] = {
    "regex": "regex",
    "choice": "choice",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_json": "json",
    "guided_grammar": "grammar",
}


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


class Body(Schema):
    model: str | None = None

    @property
    def estimate(self) -> Estimate:
        raise NotImplementedError

    @property
    def is_streamed(self) -> bool:
        return False

    @property
    def wants_usage_chunk(self) -> bool:
        return False

    @property
    def may_be_cached(self) -> bool:
        return True

    @property
    def cache_version(self) -> int:
        """Return a number that is raised for each kind of request whose answers are corrected.

        It is part of the cache key, so that the wrong answers of an older release are not reused.
        """
        return 0


class GenerationBody(Body):
    """A request to generate text. A sampling setting that is None uses the model's default."""

    ignored_fields = frozenset(
        {"user", "store", "metadata", "service_tier", "safety_identifier", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
        | {"guided_decoding_backend", "guided_whitespace_pattern"}
    )
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "n": (1,),
        "stream": (False,),
        "min_tokens": (0,),
        "choice_probabilities": (False,),
        # These are vLLM's fields, at the values that ask for what Headrace does anyway.
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
    }

    max_tokens: TokenCount | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Fraction | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 and -1 keep all tokens.")
    min_p: Fraction | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        StopStrings, BeforeValidator(_as_list, json_schema_input_type=str | StopStrings)
    ] = Field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict
    )
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=1024, fail_fast=True)
    regex: Regex | None = Field(None, description="The whole answer must match this.")
    choice: Options | None = Field(None, description="The answer must be one of these strings.")
    guided_regex: Regex | None = None
    guided_choice: Options | None = None
    guided_json: SchemaOrText | None = None
    guided_grammar: Grammar | None = Field(None, description="A grammar in GBNF or Lark.")
    structured_outputs: StructuredOutputs | None = None
    choice_probabilities: bool = Field(False, description="Report each option's probability.")
    min_tokens: int = Field(0, ge=0, lt=2**31)
    stream: bool = False
    stream_options: Any = Field(None, description="`include_usage` adds a last chunk.")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_bias_count(cls, given: Any) -> Any:
        # The size is checked before the entries. Otherwise pydantic could build an error for each
        # entry of a huge dict.
        if isinstance(given, dict) and len(given) > 1024:
            raise ValueError("Input should have at most 1,024 tokens")
        return given

    @field_validator(*FORMAT_FIELDS, "structured_outputs")
    @classmethod
    def _forbid_second_format(cls, given: Any, info: ValidationInfo) -> Any:
        require_no_format(info)
        return given

    @field_validator("choice_probabilities")
    @classmethod
    def _require_options(cls, is_wanted: bool, info: ValidationInfo) -> bool:
        given = info.data
        nested = getattr(given.get("structured_outputs"), "choice", None)
        if not (options := given.get("choice") or given.get("guided_choice") or nested):
            raise ValueError("It needs choice")
        if sum(map(len, options)) > MAX_FORMAT_CHARACTERS:
            raise ValueError(f"The options may have {MAX_FORMAT_CHARACTERS:,} characters in all")
        return is_wanted

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def num_choices(self) -> int:
        """Return the number of choices to generate for each prompt."""
        return 1

    @property
    def num_top_logprobs(self) -> int | None:
        """Return the number of top log probabilities per token, or None if logprobs are off."""
        return None

    @property
    def output_format(self) -> OutputFormat | None:
        for name, kind in FORMAT_FIELDS.items():
            if (value := getattr(self, name)) is not None:
                return OutputFormat(kind, value, name)
        return self.structured_outputs.format if self.structured_outputs else None

    @property
    def wants_usage_chunk(self) -> bool:
        return isinstance(self.stream_options, dict) and bool(
            self.stream_options.get("include_usage")
        )

    @property
    def texts(self) -> list[str]:
        """Return text that approximates each prompt, for estimates made without a tokenizer."""
        raise NotImplementedError

    @property
    def estimate(self) -> Estimate:
        each = [Estimate.of(text, self.token_limit, self.num_choices) for text in self.texts]
        return Estimate(sum(estimate.tokens for estimate in each), each[0].prefix)

    @property
    def is_streamed(self) -> bool:
        return self.stream

    @property
    def may_be_cached(self) -> bool:
        return (self.temperature == 0 or self.seed is not None) and not self.stream

    @property
    def cache_version(self) -> int:
        return int(self.output_format is not None)


def require_no_format(info: ValidationInfo) -> None:
    """Reject the field under validation if an earlier field has set the answer's format."""
    for name in (*FORMAT_FIELDS, "structured_outputs"):
        if info.data.get(name) is not None:
            raise ValueError(f"It cannot be given together with {name}")
