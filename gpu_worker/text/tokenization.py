"""The answers to /tokenize and /detokenize, which need no engine request."""

from typing import Any

from gpu_worker.engine.errors import RequestError, require_known_tokens
from gpu_worker.text.answer import Answer
from gpu_worker.text.chat_prompt import ChatPromptWriter
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.reasoning import UNLIMITED, AnswerNeeds
from jobs.model.attempt import Claim
from jobs.model.bodies.conversation import ReasoningOptions
from jobs.model.bodies.tokenization import DetokenizeBody, TokenizeBody
from jobs.model.job import Json

# A caller may want to know by how much a prompt is too long, so a text may have this many tokens,
# even if the context holds fewer.
MAX_COUNTED_TOKENS = 262_144


class Tokenization(Answer):
    def __init__(
        self, claim: Claim, body: TokenizeBody | DetokenizeBody, model: LoadedModel
    ) -> None:
        super().__init__(claim)
        tokenizer = model.tokenizer
        if isinstance(body, DetokenizeBody):
            if len(body.tokens) > tokenizer.max_context:
                message = (
                    f"tokens has more than the {tokenizer.max_context:,} that the context holds."
                )
                raise RequestError("context_length_exceeded", message)
            require_known_tokens(body.tokens, tokenizer.vocab_size, "tokens")
            self._response: Json = {"prompt": tokenizer.decode_all(body.tokens)}
            return
        tokens = _tokens_of(body, model, claim.created_at)
        self._response = {
            "count": len(tokens),
            "max_model_len": model.max_length,
            "tokens": tokens,
            "token_strs": tokenizer.pieces_of(tokens) if body.return_token_strs else None,
        }

    def add_output(self, output: Any) -> int:
        raise NotImplementedError

    def response(self) -> Json:
        return self._response


def _tokens_of(body: TokenizeBody, model: LoadedModel, created_at: float) -> list[int]:
    """Return the tokens that the model would be given for the same prompt or messages."""
    tokenizer = model.tokenizer
    limit = max(tokenizer.max_context, MAX_COUNTED_TOKENS)
    if body.prompt is not None:
        encode = (
            tokenizer.encode_chat if body.add_special_tokens is False else tokenizer.encode_text
        )
        return encode(body.prompt, limit)
    tokens, _ = ChatPromptWriter(
        model=model,
        conversation=body.conversation,
        images=model.images_of(body.conversation),
        options=ReasoningOptions(),
        answer=AnswerNeeds(),
        max_tokens_after=lambda _: UNLIMITED,
        created_at=created_at,
        max_prompt_tokens=limit,
    ).write()
    if body.add_special_tokens:
        return tokenizer.encode_text(tokenizer.decode_all(tokens), limit)
    return tokens
