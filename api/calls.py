"""/v1/chat/completions, /v1/completions and /v1/embeddings"""

from fastapi import APIRouter, Response

from api.call import TheCall
from api.json_body import documented
from api.streams.relay import EVENT_STREAM
from jobs.bodies.chat import ChatBody
from jobs.bodies.completions import CompletionBody
from jobs.bodies.embeddings import EmbeddingBody

router = APIRouter(prefix="/v1", tags=["Waiting calls"])

CHAT = documented(ChatBody, {"messages": [{"role": "user", "content": "Name three rivers."}]})
TEXT = documented(CompletionBody, {"prompt": "The longest river is"})
EMBEDDINGS = documented(EmbeddingBody, {"input": ["The Nile", "The Amazon"]})


@router.post("/chat/completions", openapi_extra=CHAT, responses=EVENT_STREAM)
async def create_chat_completion(call: TheCall) -> Response:
    return await call.answer(*await call.submit("/v1/chat/completions"))


@router.post("/completions", openapi_extra=TEXT, responses=EVENT_STREAM)
async def create_completion(call: TheCall) -> Response:
    return await call.answer(*await call.submit("/v1/completions"))


@router.post("/embeddings", openapi_extra=EMBEDDINGS)
async def create_embeddings(call: TheCall) -> Response:
    return await call.answer(*await call.submit("/v1/embeddings"))
