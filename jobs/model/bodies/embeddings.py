"""The request body of /v1/embeddings."""

from typing import Literal

from pydantic import Field

from jobs.model.bodies.base import Body
from jobs.model.bodies.inputs import Input, Inputs, as_list, text_for_estimate
from jobs.model.estimate import BYTES_PER_TOKEN, Estimate


class EmbeddingBody(Body):
    ignored_fields = frozenset({"user"})

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, lt=2**31)
    truncate: bool = Field(False, description="Cut an input to the model's length.")

    @property
    def inputs(self) -> list[Input]:
        return as_list(self.input)

    @property
    def estimate(self) -> Estimate:
        sizes = (len(text_for_estimate(given).encode()) for given in self.inputs)
        return Estimate(sum(size // BYTES_PER_TOKEN + 1 for size in sizes), prefix="")
