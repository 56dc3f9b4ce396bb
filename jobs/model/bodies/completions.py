"""The request body of /v1/completions."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, ValidationInfo, field_validator

from jobs.model.bodies.base import MAX_TOP_LOGPROBS, Choices, GenerationBody
from jobs.model.bodies.inputs import MAX_INPUTS, Input, Inputs, as_list, text_for_estimate


class CompletionBody(GenerationBody):
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.ignored_values,
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "add_special_tokens": (True,),
    }

    max_tokens: int | None = Field(None, ge=0, lt=2**31, description="0 only scores or echoes.")
    prompt: Inputs
    n: Choices = 1
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("n")
    @classmethod
    def _limit_total_choices(cls, n: int, info: ValidationInfo) -> int:
        if n * len(as_list(info.data.get("prompt", ""))) > MAX_INPUTS:
            raise ValueError(f"Times the number of prompts, it should be at most {MAX_INPUTS:,}")
        return n

    @property
    def prompts(self) -> list[Input]:
        return as_list(self.prompt)

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def texts(self) -> list[str]:
        return list(map(text_for_estimate, self.prompts))
