"""Incremental detokenization: turns tokens into text as they are generated."""

from collections.abc import Callable

REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
MAX_UNREAD_TOKENS = 16
MAX_TOKENS_PER_CHARACTER = 4


class Detokenizer:
    """Decodes new tokens after a few earlier ones, since a token's text can depend on context."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        continues: list[int],
        hidden_between: tuple[int, frozenset[int]] | None = None,
    ) -> None:
        self._decode, self._hidden_between, self._is_hiding = decode, hidden_between, False
        self._context = _initial_context(continues, decode)
        self._unread: list[int] = []

    def append(self, token: int) -> None:
        if self._hidden_between:
            first, following = self._hidden_between
            self._is_hiding = token not in following if self._is_hiding else token == first
        if not self._is_hiding:
            self._unread.append(token)

    def read(self, *, final: bool) -> str:
        """Return the new text. Unless `final`, hold back text that ends in a partial character."""
        text = self._decode_after(self._context, self._unread)
        if not text or (text.endswith(REPLACEMENT_CHARACTER) and not final):
            return self._trim_unread(text) if len(self._unread) > MAX_UNREAD_TOKENS else ""
        self._context, self._unread = self._unread, []
        return text

    def _trim_unread(self, text: str) -> str:
        """Consume all but the last few unread tokens and return their text, if they split cleanly.

        Without this, a long run that never completes a character would be re-decoded per token.
        """
        start = self._unread[:-MAX_TOKENS_PER_CHARACTER]
        rest = self._unread[-MAX_TOKENS_PER_CHARACTER:]
        context = start if (ready := self._decode_after(self._context, start)) else self._context
        if ready + self._decode_after(context, rest) != text:
            return ""
        self._context, self._unread = context, rest
        return ready

    def _decode_after(self, context: list[int], tokens: list[int]) -> str:
        return self._decode(context + tokens)[len(self._decode(context)) :]


def _initial_context(tokens: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    """Return the shortest tail of the tokens that starts on a whole character, or the last 8."""
    for length in range(1, 9):
        if (text := decode(tokens[-length:])) and not text.startswith(REPLACEMENT_CHARACTER):
            break
    return tokens[-length:]
