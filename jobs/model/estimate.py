"""What can be told of a request without a tokenizer, which only workers have."""

import zlib
from typing import NamedTuple, Self

BYTES_PER_TOKEN = 4
USUAL_ANSWER, LONGEST_ANSWER = 256, 4096

# A prefix key has a short hash of the text up to each of these lengths. So sorting by key brings
# texts with a common start together, and two keys tell how long that start is.
LEVELS = [round(256 * 2 ** (step / 2)) for step in range(19)]
DIGITS = 6


class Estimate(NamedTuple):
    tokens: int  # of the prompt and the answer
    prefix: str  # its key, which is empty for a short prompt

    @classmethod
    def of(cls, prompt: str, token_limit: int | None, choices: int = 1) -> Self:
        text, hashes, checksum, start = prompt.encode(), [], 0, 0
        for end in LEVELS:
            if end > len(text):
                break
            checksum, start = zlib.crc32(text[start:end], checksum), end
            hashes.append(f"{checksum:08x}"[:DIGITS])
        answer = min(USUAL_ANSWER if token_limit is None else token_limit, LONGEST_ANSWER)
        return cls(len(text) // BYTES_PER_TOKEN + max(answer, 1) * choices, "".join(hashes))


def starts_of(prefix: str) -> list[str]:
    """The key itself, and then those of its prompt's ever shorter starts."""
    return [prefix[:end] for end in range(len(prefix), 0, -DIGITS)]


def shared_tokens(prefix: str, other: str) -> int:
    """At least this many start both prompts."""
    levels = min(len(prefix), len(other)) // DIGITS
    while not prefix.startswith(other[: levels * DIGITS]):
        levels -= 1
    return LEVELS[levels - 1] // BYTES_PER_TOKEN if levels else 0
