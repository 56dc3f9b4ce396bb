"""/v1/chat/completions, /v1/completions and /v1/embeddings"""

from fastapi import APIRouter, Response

from api.json_body import documented
from api.streams.relay import EVENT_STREAM
from api.synchronous import TheSynchronousRequest
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.embeddings import EmbeddingBody

router = APIRouter(prefix="/v1", tags=["Waiting calls"])

CHAT = documented(ChatBody, {"messages": [{"role": "user", "content": "Name three rivers."}]})
TEXT = documented(CompletionBody, {"prompt": "The longest river is"})
EMBEDDINGS = documented(EmbeddingBody, {"input": ["The Nile", "The Amazon"]})


@router.post("/chat/completions", openapi_extra=CHAT, responses=EVENT_STREAM)
async def create_chat_completion(call: TheSynchronousRequest) -> Response:
    return await call.answer(*await call.submit("/v1/chat/completions"))


@router.post("/completions", openapi_extra=TEXT, responses=EVENT_STREAM)
async def create_completion(call: TheSynchronousRequest) -> Response:
    return await call.answer(*await call.submit("/v1/completions"))


@router.post("/embeddings", openapi_extra=EMBEDDINGS)
async def create_embeddings(call: TheSynchronousRequest) -> Response:
    return await call.answer(*await call.submit("/v1/embeddings"))
