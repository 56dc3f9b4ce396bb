"""Constrained decoding: keeps one answer within its grammar."""

import re
from typing import TYPE_CHECKING

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.spelling import Speller

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

# The answers under one grammar often begin alike, so they share the first masks that are found.
NUM_SHARED_MASKS = 16
MAX_QUOTED_CHARACTERS = 300
VIOLATION_CAUSE = "it needs text that this model's tokens cannot spell"
# These are parts of llguidance's errors, each with its meaning to the user.
CAUSES = {
    "NoExtension": "no token can continue the answer",
    "look-around, including": "lookaheads and lookbehinds are not supported",
    "not supported yet; Word": "word boundaries are not supported",
    "lookarounds not supported": "`^` and `$` are supported only at the ends of a pattern",
    "fuel|too many (expr|state)|lexer.* (failed|too big)|determine if": "a pattern is too complex",
    "Too many items|Current row has": "it has too many alternatives or optional properties at once",
    "schema too large|grammar size": "it is too large",
}


def parser_limits() -> "LLParserLimits":
    """Return limits under which an answer is not stopped half way.

    At llguidance's defaults, that happens in an object with 700 optional properties, and in a
    string that must match four patterns.
    """
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=100_000, step_lexer_fuel=2_000_000, verbose_errors=False)


def unenforceable(cause: str) -> RequestError:
    return RequestError("invalid_grammar", f"The output format cannot be enforced: {cause}.")


def explain(error: str) -> str:
    """Return the cause of an llguidance error, without its excerpts of our own grammar."""
    error = re.split(r"\n +\d+ \| |\n<state>|<non-verbose/>", error)[0]
    # A syntax error quotes the regex, and gives the cause on the last line.
    syntax = re.search(r"regex parse error:\n.*\nerror: (.*)", error, re.DOTALL)
    cause = syntax[1] if syntax else re.sub(r"^at \d+\(\d+\): (failed to compile.*?: )?", "", error)
    if known := next((text for part, text in CAUSES.items() if re.search(part, cause)), None):
        return known
    cause = shorten(" ".join(cause.split()))
    return f"the regex is not valid: {cause}" if syntax else cause


def shorten(text: str) -> str:
    """Leave out the middle of a long text, since a message often ends with its cause."""
    half = MAX_QUOTED_CHARACTERS // 2
    return text if len(text) <= MAX_QUOTED_CHARACTERS else f"{text[:half]}…{text[-half:]}"


class Constraint:
    """The parser state of one answer under a grammar.

    The methods take the whole answer so far, and advance or roll back the parser to match. So
    callers need no special handling for speculative tokens, preemption or resumed requests.
    """

    def __init__(
        self, matcher: "LLMatcher", speller: Speller | None, end_tokens: frozenset[int]
    ) -> None:
        self._matcher, self._speller = matcher, speller
        self._end_tokens = end_tokens
        self._parsed: list[int] = []
        self._is_violated = False
        self._shared_masks: dict[tuple[int, ...], bytes] = {}

    def for_new_answer(self) -> "Constraint":
        """Return a constraint with the same grammar. This one must not have parsed any token."""
        new = Constraint(self._matcher.deep_copy(), self._speller, self._end_tokens)
        new._shared_masks = self._shared_masks
        return new

    @property
    def error(self) -> RequestError | None:
        """Return an error if the parser failed or the answer broke the grammar, or else None.

        After an error, the answer cannot be trusted to fit the grammar.
        """
        if error := self._matcher.get_error():
            return unenforceable(explain(error))
        return unenforceable(VIOLATION_CAUSE) if self._is_violated else None

    def allowed_after(self, answer: list[int]) -> bytes | None:
        """Return a bitmask of the tokens that may follow the answer.

        Return None if the answer has ended, or ends in a speculative token that the grammar
        rejects.
        """
        if not self._parse(answer):
            return None
        mask, key = self._matcher.compute_bitmask(), tuple(answer)
        if not self._speller or self._matcher.is_error():
            return mask
        mask = self._shared_masks.get(key) or self._speller.narrow(mask, self._matcher)
        if len(self._shared_masks) < NUM_SHARED_MASKS:
            self._shared_masks[key] = mask
        return mask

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
