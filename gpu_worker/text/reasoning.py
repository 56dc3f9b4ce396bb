"""A model's reasoning: how its template marks it, how long it may be, and where it ends.

The engine knows nothing of reasoning. The model first writes freely. If the answer has rules of
its own, such as a grammar, or if the reasoning runs out of tokens, a new engine request continues
after the closing tag. That request finds the earlier tokens in the prefix cache.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gpu_worker.engine.request import Output
from gpu_worker.text.detokenizer import Detokenizer
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import GEMMA_4, length_before_partial_match
from jobs.model.bodies.conversation import Conversation, Effort, ReasoningOptions

# Each entry has an opening tag, a closing tag, and the usual text between that and the answer.
KNOWN_TAGS = [("<think>", "</think>", "\n\n"), ("[THINK]", "[/THINK]", "")]
GEMMA_CHANNEL_TAGS = "<|channel>", "<channel|>"
BUDGETS: dict[Effort, int] = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
}
UNLIMITED = 2**31
# An answer of unknown length keeps half of `max_tokens`, up to this many.
MAX_RESERVED_TOKENS = 4096
# A model that has written this many tokens and has not opened its reasoning is answering.
MAX_OPENING_TOKENS = 8
# The model writes its own line breaks after the closing tag, since it picks worse answers after
# any others. This many tokens of the budget are kept for them.
LINE_BREAK_TOKENS = 2


class AnswerMarkup(NamedTuple):
    """The tokens with which a model may leave its answer, so that what follows is not content."""

    # These end the answer, whether or not the model's files list them as end tokens.
    end_tokens: frozenset[int] = frozenset()
    # The text from the first token until any of the others is left out of the answer.
    hidden_between: tuple[int, frozenset[int]] | None = None


class AnswerStart(NamedTuple):
    """What the tokens before an answer have already settled about it."""

    preamble: str = ""  # The content begins with this text.
    callee: str | None = None  # The answer is the arguments of this function.
    is_text: bool = False  # The answer holds no call, whatever it looks like.


class ReasoningFormat:
    """The tags between which one model reasons."""

    # The model ends its reasoning with a line break even if none follows the closing tag.
    closes_on_new_line = False

    def __init__(self, opening: str, closing: str, separator: str, tokenizer: Tokenizer) -> None:
        self.opening, self.closing, self.separator = opening, closing, separator
        self.encode, self.decode = tokenizer.encode_piece, tokenizer.decoder((opening, closing))
        # Only after one of these tokens can a closing tag have been completed.
        self.last_tokens = tokenizer.tokens_containing(closing[-1])
        self.forced_closing = f"\n{closing}" if separator or self.closes_on_new_line else closing
        self.forced_tokens = self.encode(self.forced_closing)
        self.closing_size = len(self.forced_tokens) + LINE_BREAK_TOKENS
        # With fewer tokens than this, the model could not reason at all between its tags.
        self.min_budget = len(self.encode(opening)) + 2 + self.closing_size
        # These begin the reasoning even without the rest of the opening tag.
        self.opening_tokens = frozenset[int]()
        # These begin the answer even without the closing tag.
        self.answer_tokens = frozenset[int]()

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ReasoningFormat | None":
        """Return the format that the model's template or vocabulary has, if any."""
        if len(tokenizer.added_tokens(GEMMA_CHANNEL_TAGS)) == len(GEMMA_CHANNEL_TAGS):
            return ThoughtChannel(tokenizer)
        for opening, closing, separator in KNOWN_TAGS:
            source = tokenizer.template.source
            if opening in source or closing in source or tokenizer.added_token(closing) is not None:
                return cls(opening, closing, separator, tokenizer)
        return None

    def is_open_after(self, prompt: str, conversation: Conversation) -> bool | None:
        """Say whether the prompt leaves the reasoning open, or return None if the model decides."""
        if conversation.ending == "in_message" and (
            begun := conversation.messages[-1].text.strip()
        ):
            return begun.startswith(self.opening) and self.closing not in begun
        if (tail := prompt[-100:].rstrip()).endswith((self.opening, self.closing)):
            return tail.endswith(self.opening)
        return None

    def markup(self, *, must_call: bool) -> AnswerMarkup:
        return AnswerMarkup()


class ThoughtChannel(ReasoningFormat):
    """Gemma 4's reasoning, whose opening tag is a special token and the channel's name."""

    closes_on_new_line = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        opening, closing = GEMMA_CHANNEL_TAGS
        super().__init__(f"{opening}thought", closing, "", tokenizer)
        self.decode = tokenizer.decoder(GEMMA_CHANNEL_TAGS)
        self.opening_tokens = tokenizer.added_tokens([opening])
        self.answer_tokens = tokenizer.added_tokens([GEMMA_4.opening])
        hidden_between = min(self.opening_tokens), self.answer_tokens | {*self.encode(closing)}
        # After its calls, the model would go on to make up their results.
        ends = tokenizer.added_tokens(["<turn|>", "<|tool_response>"])
        self._markup = AnswerMarkup(ends, hidden_between)

    def markup(self, *, must_call: bool) -> AnswerMarkup:
        return self._markup


def asked_effort(options: ReasoningOptions, default: Effort | None) -> Effort | None:
    return options.effort or (None if options.enabled and default == "none" else default)


def asked_budget(options: ReasoningOptions, default: Effort | None) -> int | None:
    """Return the most tokens of reasoning that a request allows, or None if nobody has said."""
    if options.enabled is False:
        return 0
    if options.max_tokens is not None:
        return options.max_tokens
    if effort := asked_effort(options, default):
        return BUDGETS.get(effort, UNLIMITED)
    return UNLIMITED if options.enabled else None


class AnswerNeeds(NamedTuple):
    """What an answer needs of the reasoning before it. The defaults are for free text."""

    # The engine must be told where the answer starts, for a grammar, a bias or the like.
    has_rules: bool = False
    least_tokens: int = 0
    most_tokens: int | None = None
    # The content must match a format, so no other text may come before it.
    has_format: bool = False

    def reserved_tokens(self, max_tokens: int) -> int:
        """Return how many of `max_tokens` the reasoning must leave for the answer."""
        half = min((max_tokens + 1) // 2, MAX_RESERVED_TOKENS)
        return self.most_tokens or max(half, self.least_tokens)


@dataclass(frozen=True)
class ReasoningPlan:
    format: ReasoningFormat
    is_open: bool  # The prompt has already opened the reasoning.
    # The reasoning may have this many tokens, with its tags. With 0, it is closed once it opens.
    budget: int
    answer_has_rules: bool

    def begin(self) -> "Reasoning":
        return Reasoning(self)


class ReasoningState(Enum):
    UNDECIDED = auto()  # The model may yet open its reasoning, or begin its answer.
    OPEN = auto()
    CLOSED = auto()  # Line breaks before the answer still count as reasoning.
    OVER = auto()


class Reasoning:
    """The reasoning of one choice, which sees the choice's tokens until the answer begins."""

    answer_start = AnswerStart()

    def __init__(self, plan: ReasoningPlan) -> None:
        self._plan, self._format = plan, plan.format
        self._state = ReasoningState.OPEN if plan.is_open else ReasoningState.UNDECIDED
        self.tokens: list[int] = []
        # This is set when the running engine request no longer agrees with the choice.
        self.needs_restart = False
        self._undecided: list[Output] = []
        self._detokenizer, self._text = Detokenizer(plan.format.decode, []), ""

    @property
    def is_over(self) -> bool:
        return self._state is ReasoningState.OVER

    @property
    def num_counted_tokens(self) -> int:
        """Return the tokens that count as used. The tags of reasoning that is off do not."""
        return len(self.tokens) if self._plan.budget else 0

    @property
    def num_reasoning_tokens(self) -> int:
        return self.num_counted_tokens

    def text(self, *, is_final: bool) -> str:
        """Return the reasoning without its tags. Unless it is final, it only ever grows."""
        opening, closing = self._format.opening, self._format.closing
        text, is_closed, _ = self._read().lstrip().removeprefix(opening).partition(closing)
        if not (is_closed or is_final):
            # A model may repeat the opening tag of its prompt.
            text = "" if opening.startswith(self._text.lstrip()) else text
            text = text[: length_before_partial_match(closing, text)]
        return text.strip()

    def add(self, output: Output) -> list[Output]:
        """Take the next output, and return any outputs that turn out to belong to the answer."""
        match self._state:
            case ReasoningState.UNDECIDED:
                return self._decide(output)
            case ReasoningState.OPEN if output.finish_reason == "stop":
                # The model has ended its turn with no answer, so it is made to give one.
                self._close(self._format.forced_tokens)
            case ReasoningState.OPEN if output.token in self._format.answer_tokens:
                self._close(self._format.forced_tokens)
            case ReasoningState.OPEN:
                self._continue(output.token)
            case _ if self._is_line_break(output):
                self._append([output.token])
                # With reasoning off, this token must not count, but the engine would count it.
                self.needs_restart = not self._plan.budget
            case _:
                return self._begin_answer([output])
        return []

    def replay(self, tokens: list[int], *, has_answer: bool) -> None:
        """Restore the tokens of an earlier attempt."""
        self._append(tokens)
        if has_answer:
            self._state = ReasoningState.OVER
        elif self._format.closing in self._read():
            self._state = ReasoningState.CLOSED
        elif tokens:
            self._state = ReasoningState.OPEN

    def _decide(self, output: Output) -> list[Output]:
        self._undecided.append(output)
        tokens, opening = [each.token for each in self._undecided], self._format.opening
        text = self._format.decode(tokens).lstrip()
        if text.startswith(opening):
            self._state = ReasoningState.OPEN
            self._append(tokens[:-1])
            self._continue(tokens[-1])
        elif (
            output.finish_reason
            or len(tokens) >= MAX_OPENING_TOKENS
            or text != opening[: len(text)]
        ):
            if self._format.opening_tokens.isdisjoint(tokens):
                return self._begin_answer(self._undecided)
            self._state, self.needs_restart = ReasoningState.OPEN, True
            *start, last = self._format.encode(opening)
            self._append(start)
            self._continue(last)
        return []

    def _continue(self, token: int) -> None:
        form = self._format
        self._append([token])
        if token in form.last_tokens and form.closing in self._read():
            self._state = ReasoningState.CLOSED
            text, closing, beyond = self._text.partition(form.closing)
            if beyond.strip():
                # The last token reaches into the answer, so it is replaced by the tag's end alone.
                self._replace_tokens(self.tokens[:-1])
                self._close(form.encode((text + closing)[len(form.decode(self.tokens)) :]))
        elif len(self.tokens) + form.closing_size >= self._plan.budget:
            self._close(form.forced_tokens)

    def _close(self, tokens: list[int]) -> None:
        self._append(tokens)
        self._state, self.needs_restart = ReasoningState.CLOSED, True

    def _is_line_break(self, output: Output) -> bool:
        has_room = len(self.tokens) < max(self._plan.budget, self._format.min_budget)
        return has_room and set(self._format.decode([output.token])) == {"\n"}

    def _begin_answer(self, outputs: list[Output]) -> list[Output]:
        """The answer's first outputs were written freely, so it begins again if it has rules."""
        self._state, self.needs_restart = ReasoningState.OVER, self._plan.answer_has_rules
        return [] if self.needs_restart else outputs

    def _replace_tokens(self, tokens: list[int]) -> None:
        self.tokens, self._text = [], ""
        self._detokenizer = Detokenizer(self._format.decode, [])
        self._append(tokens)

    def _append(self, tokens: list[int]) -> None:
        self.tokens += tokens
        for token in tokens:
            self._detokenizer.append(token)

    def _read(self) -> str:
        self._text += self._detokenizer.read(final=False)
        return self._text
