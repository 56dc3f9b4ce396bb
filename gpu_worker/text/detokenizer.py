"""Turns tokens into text as they come, with the same result as decoding them all at once."""

from collections.abc import Callable

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MOST_UNREAD, CHARACTER_TOKENS = 16, 4


class Detokenizer:
    """A token's text can depend on those before it, so each is decoded behind a few of them."""

    def __init__(self, decode: Callable[[list[int]], str], continues: list[int]) -> None:
        self._decode = decode
        self._context = _whole_characters_ending(continues, decode)
        self._unread: list[int] = []

    def append(self, token: int) -> None:
        self._unread.append(token)

    def read(self, *, final: bool) -> str:
        """The text of the unread tokens. Half a character is held back, unless this is the end."""
        text = self._after(self._context, self._unread)
        if not text or (text.endswith(INCOMPLETE) and not final):
            return self._shorten(text) if len(self._unread) > MOST_UNREAD else ""
        self._context, self._unread = self._unread, []
        return text

    def _shorten(self, text: str) -> str:
        """Reads the start of a run that never yields, or each token would decode it all again."""
        start, rest = self._unread[:-CHARACTER_TOKENS], self._unread[-CHARACTER_TOKENS:]
        context = start if (ready := self._after(self._context, start)) else self._context
        if ready + self._after(context, rest) != text:
            return ""
        self._context, self._unread = context, rest
        return ready

    def _after(self, context: list[int], tokens: list[int]) -> str:
        return self._decode(context + tokens)[len(self._decode(context)) :]


def _whole_characters_ending(tokens: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    for length in range(1, 9):
        if (text := decode(tokens[-length:])) and not text.startswith(INCOMPLETE):
            break
    return tokens[-length:]
