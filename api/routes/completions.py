"""The routes for completions, embeddings and tokenization, which wait for a result."""

from fastapi import APIRouter, Response

from api.json_body import request_body_docs
from api.streams.sse import EVENT_STREAM_DOCS
from api.synchronous import SynchronousRequestDep
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.tokenization import DetokenizeBody, TokenizeBody

# Do not rename the tag: clients generated from the OpenAPI document name a class after it.
router = APIRouter(tags=["Waiting calls"])

CHAT_DOCS = request_body_docs(
    ChatBody, {"messages": [{"role": "user", "content": "Name three rivers."}]}
)
COMPLETION_DOCS = request_body_docs(CompletionBody, {"prompt": "The longest river is"})
EMBEDDING_DOCS = request_body_docs(EmbeddingBody, {"input": ["The Nile", "The Amazon"]})
TOKENIZE_DOCS = request_body_docs(TokenizeBody, {"prompt": "The Nile"})
DETOKENIZE_DOCS = request_body_docs(DetokenizeBody, {"tokens": [504, 16]})


@router.post("/v1/chat/completions", openapi_extra=CHAT_DOCS, responses=EVENT_STREAM_DOCS)
async def create_chat_completion(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/v1/chat/completions"))


@router.post("/v1/completions", openapi_extra=COMPLETION_DOCS, responses=EVENT_STREAM_DOCS)
async def create_completion(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/v1/completions"))


@router.post("/v1/embeddings", openapi_extra=EMBEDDING_DOCS)
async def create_embeddings(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/v1/embeddings"))


@router.post("/tokenize", openapi_extra=TOKENIZE_DOCS)
async def tokenize(request: SynchronousRequestDep) -> Response:
    """Return the tokens that the model would be given for a prompt or for messages."""
    return await request.respond(*await request.submit("/tokenize"))


@router.post("/detokenize", openapi_extra=DETOKENIZE_DOCS)
async def detokenize(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/detokenize"))
