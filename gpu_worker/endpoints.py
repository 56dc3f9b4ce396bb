"""What differs between endpoints: how a body becomes a prompt, and how text becomes a choice."""

from typing import Any, Protocol

from gpu_worker.tokenizer import Tokenizer
from jobs.bodies import ChatBody, CompletionBody
from jobs.job import Json


class Endpoint(Protocol):
    object: str
    id_prefix: str
    default_max_tokens: int | None  # None: until the context is full
    continues_prompt: bool  # the answer's first token is decoded as part of the prompt's text

    def prompt(self, body: Any, tokenizer: Tokenizer) -> list[int]: ...

    def choice(self, text: str) -> Json: ...


class ChatCompletions(Endpoint):
    object = "chat.completion"
    id_prefix = "chatcmpl"
    default_max_tokens = None
    continues_prompt = False

    def prompt(self, body: ChatBody, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode_chat(body.messages)

    def choice(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}


class Completions(Endpoint):
    object = "text_completion"
    id_prefix = "cmpl"
    default_max_tokens = 16  # OpenAI's
    continues_prompt = True

    def prompt(self, body: CompletionBody, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode_text(body.prompt)

    def choice(self, text: str) -> Json:
        return {"text": text}


ENDPOINTS: dict[str, Endpoint] = {
    "/v1/chat/completions": ChatCompletions(),
    "/v1/completions": Completions(),
}
