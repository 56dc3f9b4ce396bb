"""The request bodies of /v1/rerank and /v1/classify."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from jobs.model.bodies.embeddings import EncoderBody
from jobs.model.bodies.inputs import MAX_INPUTS, Input, Inputs, as_list
from jobs.model.estimate import BYTES_PER_TOKEN, Estimate


def _text_of(document: Any) -> Any:
    is_wrapped = isinstance(document, dict) and document.keys() == {"text"}
    return document["text"] if is_wrapped else document


Document = Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | dict[str, str])]


class RerankBody(EncoderBody):
    query: str
    documents: list[Document] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    top_n: int = Field(0, ge=0, lt=2**31, description="0 returns every document's score.")
    return_documents: bool = False

    @property
    def inputs(self) -> list[Input]:
        return list(self.documents)

    @property
    def estimate(self) -> Estimate:
        queries = len(self.query.encode()) // BYTES_PER_TOKEN * len(self.documents)
        return Estimate(min(super().estimate.tokens + queries, 2**30), prefix="")


class ClassifyBody(EncoderBody):
    input: Inputs

    @property
    def inputs(self) -> list[Input]:
        return as_list(self.input)
