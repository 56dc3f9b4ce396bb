"""What each endpoint takes. The API checks a body with these, and the worker reads it with them."""

from typing import Literal

from jobs.bodies.base import Body
from jobs.bodies.chat import ChatBody
from jobs.bodies.completions import CompletionBody
from jobs.bodies.embeddings import EmbeddingBody
from jobs.bodies.responses import ResponseBody

EndpointName = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/responses": ResponseBody,
}
