"""The routes for completions, embeddings, scores and tokenization, which wait for a result."""

from fastapi import APIRouter, Response

from api.json_body import request_body_docs
from api.streams.sse import EVENT_STREAM_DOCS
from api.synchronous import SynchronousRequestDep
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.scoring import ClassifyBody, RerankBody
from jobs.model.bodies.tokenization import DetokenizeBody, TokenizeBody

# Do not rename the tag: clients generated from the OpenAPI document name a class after it.
router = APIRouter(tags=["Waiting calls"])

CHAT_DOCS = request_body_docs(
    ChatBody, {"messages": [{"role": "user", "content": "Name three rivers."}]}
)
COMPLETION_DOCS = request_body_docs(CompletionBody, {"prompt": "The longest river is"})
EMBEDDING_DOCS = request_body_docs(EmbeddingBody, {"input": ["The Nile", "The Amazon"]})
RERANK_DOCS = request_body_docs(
    RerankBody, {"query": "Longest river", "documents": ["The Nile", "Everest"]}
)
CLASSIFY_DOCS = request_body_docs(ClassifyBody, {"input": "A lovely walk by the river."})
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


@router.post("/v1/rerank", openapi_extra=RERANK_DOCS)
async def rerank(request: SynchronousRequestDep) -> Response:
    """Score each document's relevance to the query, and return the best first."""
    return await request.respond(*await request.submit("/v1/rerank"))


@router.post("/v1/classify", openapi_extra=CLASSIFY_DOCS)
async def classify(request: SynchronousRequestDep) -> Response:
    """Return each input's likeliest label, and the probability of every label."""
    return await request.respond(*await request.submit("/v1/classify"))


@router.post("/tokenize", openapi_extra=TOKENIZE_DOCS)
async def tokenize(request: SynchronousRequestDep) -> Response:
    """Return the tokens that the model would be given for a prompt or for messages."""
    return await request.respond(*await request.submit("/tokenize"))


@router.post("/detokenize", openapi_extra=DETOKENIZE_DOCS)
async def detokenize(request: SynchronousRequestDep) -> Response:
    return await request.respond(*await request.submit("/detokenize"))
