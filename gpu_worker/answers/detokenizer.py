"""Turns tokens into text as they come, with the same result as decoding them all at once."""

from collections.abc import Callable

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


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
        text = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        if not text or (text.endswith(INCOMPLETE) and not final):
            return ""
        self._context, self._unread = self._unread, []
        return text


def _whole_characters_ending(tokens: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    for length in range(1, 9):
        if (text := decode(tokens[-length:])) and not text.startswith(INCOMPLETE):
            break
    return tokens[-length:]
