"""The request body of each inference endpoint. Both the API and the worker parse with these."""

from typing import Literal

from jobs.model.bodies.base import Body
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.pass_through import (
    PassThroughBody,
    PassThroughEncoderBody,
    PassThroughResponseBody,
)
from jobs.model.bodies.responses import ResponseBody
from jobs.model.bodies.scoring import ClassifyBody, RerankBody
from jobs.model.bodies.tokenization import DetokenizeBody, TokenizeBody
from jobs.model.errors import Refusal
from jobs.model.job import Json

EndpointName = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/rerank",
    "/v1/classify",
]

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/responses": ResponseBody,
    "/v1/rerank": RerankBody,
    "/v1/classify": ClassifyBody,
}
# These endpoints only take synchronous requests. They are jobs, since only workers have tokenizers.
TOKENIZATION_BODIES: dict[str, type[Body]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
ENGINE_BODIES = BODIES | TOKENIZATION_BODIES
PASS_THROUGH_BODIES: dict[str, type[PassThroughBody]] = {
    "/v1/chat/completions": PassThroughBody,
    "/v1/completions": PassThroughBody,
    "/v1/embeddings": PassThroughEncoderBody,
    "/v1/responses": PassThroughResponseBody,
    "/v1/rerank": PassThroughEncoderBody,
    "/v1/classify": PassThroughEncoderBody,
}

AnyResponseBody = ResponseBody | PassThroughResponseBody


def read_accepted(endpoint: str, given: Json) -> Body:
    """Read the body of a stored job, whichever kind of model it was accepted for."""
    try:
        return ENGINE_BODIES[endpoint].read(given)
    except Refusal:
        return PASS_THROUGH_BODIES[endpoint].read(given)
