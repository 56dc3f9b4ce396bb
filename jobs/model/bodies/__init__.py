"""The request body of each inference endpoint. Both the API and the worker parse with these."""

from typing import Literal

from jobs.model.bodies.base import Body
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.responses import ResponseBody

EndpointName = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/responses": ResponseBody,
}
