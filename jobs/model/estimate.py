"""Estimates a request's tokens and prompt prefix without a tokenizer, which only workers have."""

import zlib
from typing import NamedTuple, Self

BYTES_PER_TOKEN = 4
DEFAULT_ANSWER_TOKENS, MAX_ANSWER_TOKENS = 256, 4096
# An image or other attachment is estimated at up to this many tokens, whatever its size in bytes.
ATTACHMENT_TOKENS = 512
MAX_GROWTH = 4  # The text that stands for an attachment has at most this many times its size.

# A prefix key joins short hashes of the prompt's first N bytes, for each length N in this list.
# Sorting by key brings prompts with a common prefix together, and comparing two keys shows roughly
# how long that prefix is.
PREFIX_LENGTHS = [round(256 * 2 ** (step / 2)) for step in range(19)]
HASH_DIGITS = 6


class Estimate(NamedTuple):
    tokens: int  # This counts both the prompt and the answer.
    prefix: str  # This is the prefix key. It is empty for a short prompt.

    @classmethod
    def of(cls, prompt: str, token_limit: int | None, choices: int = 1) -> Self:
        text, hashes, checksum, start = prompt.encode(), [], 0, 0
        for end in PREFIX_LENGTHS:
            if end > len(text):
                break
            checksum, start = zlib.crc32(text[start:end], checksum), end
            hashes.append(f"{checksum:08x}"[:HASH_DIGITS])
        limit = DEFAULT_ANSWER_TOKENS if token_limit is None else token_limit
        answer = min(limit, MAX_ANSWER_TOKENS)
        return cls(len(text) // BYTES_PER_TOKEN + max(answer, 1) * choices, "".join(hashes))


def text_for_attachment(content: str) -> str:
    """Return an attachment's repeated checksum, so that equal attachments share a prefix.

    The copies are few for a small one, or a list of tiny parts would take gigabytes.
    """
    whole = content.encode()
    size = min(ATTACHMENT_TOKENS * BYTES_PER_TOKEN, MAX_GROWTH * len(whole))
    checksum = f"{zlib.crc32(whole):08x}"
    return checksum * (size // len(checksum))


def prefix_keys_of(prefix: str) -> list[str]:
    """Return the prefix key, followed by the keys of ever shorter prefixes of the same prompt."""
    return [prefix[:end] for end in range(len(prefix), 0, -HASH_DIGITS)]


def shared_tokens(prefix: str, other: str) -> int:
    """Estimate how many leading tokens two prompts share, given their `Estimate.prefix` keys.

    The shared length is rounded down to one of PREFIX_LENGTHS.
    """
    levels = min(len(prefix), len(other)) // HASH_DIGITS
    while not prefix.startswith(other[: levels * HASH_DIGITS]):
        levels -= 1
    return PREFIX_LENGTHS[levels - 1] // BYTES_PER_TOKEN if levels else 0
