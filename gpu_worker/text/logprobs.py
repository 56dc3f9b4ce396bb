"""Formats log probabilities for OpenAI's chat completions and text completions."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.job import Json


class ScoredToken(NamedTuple):
    token: int
    text_offset: int
    # A prompt's first token has no logprob, because no token precedes it.
    logprob: float | None
    top: Sequence[tuple[int, float]]


def score_prompt(
    tokens: list[int], text: str, logprobs: list[Any], tokenizer: Tokenizer
) -> list[ScoredToken]:
    """Pair each token of an echoed prompt with its logprob and its offset in the text.

    A token that does not appear in the text, such as an added BOS, does not advance the offset.
    """
    decoder, scored, offset = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    for token, (logprob, top) in zip(tokens, [(None, ()), *logprobs], strict=True):
        scored.append(ScoredToken(token, offset, logprob, top))
        spelt = decoder.decode(tokenizer.bytes_of(token))
        # SentencePiece adds a space before the first word, which the text does not have.
        spellings = spelt, spelt.removeprefix(" ")
        offset += next((len(each) for each in spellings if text.startswith(each, offset)), 0)
    return scored


def for_chat(scored: list[ScoredToken], tokenizer: Tokenizer) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        raw = tokenizer.bytes_of(token)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": logprob, "bytes": [*raw]}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in scored
    ]
    return {"content": content, "refusal": None}


def for_completions(scored: list[ScoredToken], tokenizer: Tokenizer) -> Json:
    def token_text(token: int) -> str:
        try:
            return (raw := tokenizer.bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def top_logprobs(each: ScoredToken) -> Json | None:
        """Return the logprobs of the top tokens and of the actual token, keyed by their text.

        If two tokens have the same text, the likelier token is kept.
        """
        if each.logprob is None:
            return None
        top: Json = {}
        for token, logprob in (*each.top, (each.token, each.logprob)):
            top.setdefault(token_text(token), logprob)
        return top

    return {
        "tokens": [token_text(each.token) for each in scored],
        "token_logprobs": [each.logprob for each in scored],
        "top_logprobs": list(map(top_logprobs, scored)),
        "text_offset": [each.text_offset for each in scored],
    }
