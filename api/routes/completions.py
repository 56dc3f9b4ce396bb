"""The routes /v1/chat/completions, /v1/completions and /v1/embeddings, which wait for a result."""

from fastapi import APIRouter, Response

from api.json_body import request_body_docs
from api.streams.sse import EVENT_STREAM_DOCS
from api.synchronous import SynchronousRequestDep
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.embeddings import EmbeddingBody

# Do not rename the tag: clients generated from the OpenAPI document name a class after it.
router = APIRouter(prefix="/v1", tags=["Waiting calls"])

CHAT_DOCS = request_body_docs(
    ChatBody, {"messages": [{"role": "user", "content": "Name three rivers."}]}
)
COMPLETION_DOCS = request_body_docs(CompletionBody, {"prompt": "The longest river is"})
EMBEDDING_DOCS = request_body_docs(EmbeddingBody, {"input": ["The Nile", "The Amazon"]})


@router.post("/chat/completions", openapi_extra=CHAT_DOCS, responses=EVENT_STREAM_DOCS)
async def create_chat_completion(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/v1/chat/completions"))


@router.post("/completions", openapi_extra=COMPLETION_DOCS, responses=EVENT_STREAM_DOCS)
async def create_completion(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/v1/completions"))


@router.post("/embeddings", openapi_extra=EMBEDDING_DOCS)
async def create_embeddings(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/v1/embeddings"))
