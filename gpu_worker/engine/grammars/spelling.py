"""Makes a model start a listed word with the token that its tokenizer would use.

A grammar that offers "Africa" or "Asia" allows every token that begins either word. A model that
would rather write "As far as I know" then picks "As", and has to answer "Asia", even though it
ranks "Africa" far higher. So where only a list of words can come next, each word keeps only its
canonical first token. No text becomes impossible.

A set of tokens is an integer here, with one bit for each token.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Bytes beyond ASCII count as letters, except 0xFF, with which llguidance marks special tokens.
LETTER = re.compile(rb"[A-Za-z\x80-\xfe]")
# Tokenizers join a space or a punctuation mark to the letters after it.
WORD = re.compile(rb"[ -/:-@\[-`{-~]?" + LETTER.pattern + b"+")
# A Lark grammar can count tokens, or name them by their ids.
ABOUT_TOKENS = re.compile(r"max_tokens\s*=|<\[(\d{1,9}(?=]>))?")
# These bound the work for one mask. They leave room for a list of about 500 English words.
MAX_TOKENS = MAX_STEPS = 2048
# The first token of a word is settled long before this length.
MAX_WORD_BYTES = 32


class _SearchError(Exception):
    """The words that may come next are too many to list, or the parser failed on one."""


class Speller:
    """Narrows the masks of one vocabulary."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self._tokenizer = tokenizer
        self._texts = [
            b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
            for token in range(tokenizer.vocab_size)
        ]
        self._word_starts = _bits([bool(WORD.fullmatch(text)) for text in self._texts])
        self._continuations = _bits([bool(LETTER.match(text)) for text in self._texts])

    def suits(self, grammar: str) -> bool:
        """Say whether the grammar takes a word however it is split, as `narrow` assumes.

        It may name a token that is no part of a word, such as the tag of a tool call.
        """
        in_words = self._word_starts | self._continuations
        return all(id_ and not in_words >> int(id_) & 1 for id_ in ABOUT_TOKENS.findall(grammar))

    def narrow(self, mask: bytes, matcher: "LLMatcher") -> bytes:
        """Return the matcher's mask without the tokens that start a listed word unusually."""
        allowed = int.from_bytes(mask, "little")
        starts = allowed & self._word_starts
        try:
            shortest = self._shortest(starts)
            if len(shortest) == starts.bit_count():
                return mask
            # The search uses a copy, because a dead end would leave the matcher in an error state.
            words = set(self._words(matcher.deep_copy(), iter(range(MAX_STEPS)), b"", [shortest]))
        except _SearchError:
            return mask
        narrowed = allowed ^ starts
        for word in words:
            first = self._tokenizer.tokenize_bytes(word)[0]
            # A tokenizer that normalises text may spell another word than it was given.
            if not (allowed >> first & 1 and word.startswith(self._texts[first])):
                return mask
            narrowed |= 1 << first
        return narrowed.to_bytes(len(mask), "little")

    def _words(
        self, matcher: "LLMatcher", steps: Iterator[int], text: bytes, forks: list[list[int]]
    ) -> Iterator[bytes]:
        """Yield every word that continues the text, by a depth-first search of the grammar.

        `forks` holds the tokens on offer at each step of the word so far, ending with this step.
        """
        *earlier, tokens = forks
        # A fork that repeats within a word means a character class, such as that of a UUID. A
        # fork of two may repeat once by chance.
        if len(tokens) > 1 and earlier.count(tokens) > (1 if len(tokens) == 2 else 0):
            raise _SearchError
        for token in tokens:
            if next(steps, None) is None or not matcher.consume_token(token):
                raise _SearchError
            longer = text + self._texts[token]
            known = longer + matcher.compute_ff_bytes()
            word = next(WORD.finditer(known))[0]
            if word != known or len(word) >= MAX_WORD_BYTES:
                yield word
            else:
                allowed = int.from_bytes(matcher.compute_bitmask(), "little")
                if matcher.is_error():
                    raise _SearchError
                if (letters := allowed & self._continuations) != allowed:
                    yield longer
                yield from self._words(matcher, steps, longer, [*forks, self._shortest(letters)])
            matcher.rollback(1)

    def _shortest(self, bits: int) -> list[int]:
        """Return the tokens in the set that do not have another of its tokens as a prefix."""
        if bits.bit_count() > MAX_TOKENS:
            raise _SearchError
        tokens = []
        while bits:
            tokens.append(bits.bit_length() - 1)
            bits ^= 1 << tokens[-1]
        shortest: list[int] = []
        for token in sorted(tokens, key=self._texts.__getitem__):
            if not (shortest and self._texts[token].startswith(self._texts[shortest[-1]])):
                shortest.append(token)
        return shortest


def _bits(flags: list[bool]) -> int:
    return int("".join("01"[flag] for flag in reversed(flags)), 2)
