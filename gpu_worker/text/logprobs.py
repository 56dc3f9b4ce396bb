"""Log probabilities, in the two forms that OpenAI gives them."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.job import Json


class Scored(NamedTuple):
    token: int
    offset: int  # in the choice's text
    logprob: float | None  # None for a prompt's first token, which follows nothing
    top: Sequence[tuple[int, float]]


def score_prompt(
    tokens: list[int], text: str, logprobs: list[Any], tokenizer: Tokenizer
) -> list[Scored]:
    """A token takes no room in the text if it is not there, as a BOS that was added."""
    decoder, scored, offset = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    for token, (logprob, top) in zip(tokens, [(None, ()), *logprobs], strict=True):
        scored.append(Scored(token, offset, logprob, top))
        spelt = decoder.decode(tokenizer.bytes_of(token))
        spellings = spelt, spelt.removeprefix(" ")  # SentencePiece adds one before the first word
        offset += next((len(each) for each in spellings if text.startswith(each, offset)), 0)
    return scored


def for_chat(scored: list[Scored], tokenizer: Tokenizer) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        raw = tokenizer.bytes_of(token)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": logprob, "bytes": [*raw]}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in scored
    ]
    return {"content": content, "refusal": None}


def for_completions(scored: list[Scored], tokenizer: Tokenizer) -> Json:
    def name(token: int) -> str:
        try:
            return (raw := tokenizer.bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def likeliest(each: Scored) -> Json | None:
        """And the token itself. Where two are spelt alike, the likelier stands."""
        if each.logprob is None:
            return None
        top: Json = {}
        for token, logprob in (*each.top, (each.token, each.logprob)):
            top.setdefault(name(token), logprob)
        return top

    return {
        "tokens": [name(each.token) for each in scored],
        "token_logprobs": [each.logprob for each in scored],
        "top_logprobs": list(map(likeliest, scored)),
        "text_offset": [each.offset for each in scored],
    }
