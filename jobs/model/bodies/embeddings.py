"""The request body of /v1/embeddings, and what it shares with other requests to an encoder."""

from typing import Literal

from pydantic import Field

from jobs.model.bodies.base import Body
from jobs.model.bodies.inputs import Input, Inputs, as_list, estimate_tokens, text_for_estimate
from jobs.model.estimate import Estimate


class EncoderBody(Body):
    """A request to a model that reads whole texts and generates none."""

    ignored_fields = frozenset({"user"})

    truncate: bool = Field(False, description="Cut an input to the model's length.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")

    @property
    def inputs(self) -> list[Input]:
        raise NotImplementedError

    @property
    def cache_version(self) -> int:
        """A request that leaves `truncate` out may have been truncated by a worker's default."""
        return int("truncate" in self.model_fields_set and not self.truncate)

    @property
    def estimate(self) -> Estimate:
        return Estimate(estimate_tokens(map(text_for_estimate, self.inputs)), prefix="")


class EmbeddingBody(EncoderBody):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, lt=2**31)

    @property
    def inputs(self) -> list[Input]:
        return as_list(self.input)
