"""Constrained decoding: keeps one answer within its grammar."""

from typing import TYPE_CHECKING

from gpu_worker.engine.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

VIOLATION_CAUSE = "it needs text that this model's tokens cannot spell"


class Constraint:
    """The parser state of one answer under a grammar.

    The methods take the whole answer so far, and advance or roll back the parser to match. So
    callers need no special handling for speculative tokens, preemption or resumed requests.
    """

    def __init__(self, matcher: "LLMatcher", end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._parsed: list[int] = []
        self._is_violated = False

    @property
    def error(self) -> RequestError | None:
        """Return an error if the parser failed or the answer broke the grammar, or else None.

        After an error, the answer cannot be trusted to fit the grammar.
        """
        cause = (
            self._matcher.get_error().partition("\n")[0][:500]
            or self._is_violated * VIOLATION_CAUSE
        )
        message = f"The output format cannot be enforced: {cause}"
        return RequestError("invalid_grammar", message) if cause else None

    def allowed_after(self, answer: list[int]) -> bytes | None:
        """Return a bitmask of the tokens that may follow the answer.

        Return None if the answer has ended, or ends in a speculative token that the grammar
        rejects.
        """
        return self._matcher.compute_bitmask() if self._parse(answer) else None

    def check(self, answer: list[int]) -> None:
        """Set `error` if the answer breaks the grammar. Do not pass speculative tokens."""
        if answer and answer[-1] in self._end_tokens:
            self._is_violated |= not (self._parse(answer[:-1]) and self._matcher.is_accepting())
        else:
            self._is_violated |= not self._parse(answer)

    def forced_after(self, answer: list[int]) -> list[int]:
        if not self._parse(answer):
            return []
        forced = self._matcher.compute_ff_tokens()
        self.check(answer + forced)
        is_over = self._matcher.is_stopped() and self._matcher.is_accepting()
        return [*forced, min(self._end_tokens)] if is_over else forced

    def _parse(self, answer: list[int]) -> bool:
        parsed = self._parsed
        kept = min(len(parsed), len(answer))
        while parsed[:kept] != answer[:kept]:
            kept -= 1
        if kept < len(parsed):
            self._matcher.rollback(len(parsed) - kept)
            del parsed[kept:]
        if not self._end_tokens.isdisjoint(new := answer[kept:]):
            return False
        if new:
            parsed += new[: self._matcher.try_consume_tokens(new)]
        return len(parsed) == len(answer)
