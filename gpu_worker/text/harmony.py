"""Harmony, the format of gpt-oss, in which a turn is a series of messages.

A message is `<|start|>assistant`, a header, `<|message|>`, a body and `<|end|>`. The header names a
channel, and may name a function as its recipient. The answer is the body of the turn's last
message: the final text, or a call's arguments. All that comes before it is read here.

A header is held back until it is whole. If it is malformed, or opens a message that the request
does not allow, it is replaced, and a new engine request continues after the replacement.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from gpu_worker.engine.request import Output
from gpu_worker.text.detokenizer import Detokenizer
from gpu_worker.text.reasoning import AnswerMarkup, AnswerNeeds, AnswerStart
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import HARMONY
from jobs.model.bodies.conversation import Effort

END, MESSAGE = "<|end|>", "<|message|>"
BOUNDARIES = ("<|start|>", END, "<|return|>", "<|call|>")
ROLE = "<|start|>assistant"
ANALYSIS_HEADER = "<|channel|>analysis<|message|>"
FINAL_HEADER = "<|channel|>final<|message|>"
NO_ANALYSIS = ANALYSIS_HEADER + END + ROLE
CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
# The template knows three efforts.
TEMPLATE_EFFORTS: dict[Effort, str] = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
# This fits the longest name of a function, even with a token for each character.
MAX_HEADER_TOKENS = 192


class HarmonyFormat:
    """The tokens in which one model writes Harmony."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        encode = tokenizer.encode_piece
        self.decode, self.decode_header = tokenizer.decode, tokenizer.decode_all
        (self.end,), (self.message,), self.role = encode(END), encode(MESSAGE), encode(ROLE)
        self.analysis_header, self.final_header = encode(ANALYSIS_HEADER), encode(FINAL_HEADER)
        self.boundaries = tokenizer.added_tokens(BOUNDARIES)
        self.control_tokens = self.boundaries | tokenizer.added_tokens(HARMONY.tags)
        self.closing_size = 1 + len(self.role) + len(self.final_header)
        self.min_budget = len(self.analysis_header) + 2 + self.closing_size

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        tags = BOUNDARIES + HARMONY.tags
        has_tokens = len(tokenizer.added_tokens(tags)) == len(tags)
        return cls(tokenizer) if has_tokens and tokenizer.template.is_harmony else None

    def markup(self, *, must_call: bool) -> AnswerMarkup:
        """Any control token ends the answer, but a required call has its header in the answer."""
        return AnswerMarkup(self.boundaries if must_call else self.control_tokens)


@dataclass(frozen=True)
class HarmonyPlan:
    format: HarmonyFormat
    has_role: bool  # The prompt has already opened the assistant's first message.
    # The messages before the answer may have this many tokens, though a preamble is never cut.
    budget: int
    max_tokens: int
    answer: AnswerNeeds
    # The model is free to call these functions.
    functions: frozenset[str]
    # A grammar writes the header of a required call, so that header belongs to the answer.
    must_call: bool

    def begin(self) -> "HarmonyReasoning":
        return HarmonyReasoning(self)


class Part(Enum):
    HEADER = auto()
    ANALYSIS = auto()
    PREAMBLE = auto()  # This is commentary for the user, before a call.
    ANSWER = auto()


class HarmonyReasoning:
    """The messages of one choice before its answer.

    The state follows from `tokens` alone, so a replay restores it. Tokens that may yet be replaced
    wait in `_held`, and are never saved.
    """

    def __init__(self, plan: HarmonyPlan) -> None:
        self._plan, self._format = plan, plan.format
        self.tokens: list[int] = []
        # This is set when the running engine request no longer agrees with the choice.
        self.needs_restart = False
        self._held: list[Output] = []
        self._held_header_size: int | None = None  # This is set while commentary is held.
        self._part, self._message_start, self._num_ended_analysis_tokens = Part.HEADER, 0, 0
        self._detokenizer, self._text = Detokenizer(plan.format.decode, []), ""
        self._preambles: list[str] = []
        self._callee: str | None = None

    @property
    def is_over(self) -> bool:
        return self._part is Part.ANSWER

    @property
    def num_counted_tokens(self) -> int:
        return len(self.tokens)

    @property
    def num_reasoning_tokens(self) -> int:
        """Return the tokens of the analysis messages, with their headers."""
        num_open = len(self.tokens) - self._message_start if self._part is Part.ANALYSIS else 0
        return self._num_ended_analysis_tokens + num_open

    @property
    def answer_start(self) -> AnswerStart:
        is_text = self._callee is None and not self._plan.must_call
        paragraphs = [*self._preambles, ""] if is_text and self.is_over else self._preambles
        return AnswerStart("\n\n".join(paragraphs), self._callee, is_text)

    def text(self, *, is_final: bool) -> str:
        """Return the text of the analysis messages. It only ever grows."""
        if self._part is Part.ANALYSIS:
            self._text += self._detokenizer.read(final=False)
        return self._text.strip()

    def add(self, output: Output) -> list[Output]:
        """Take the next output, and return any outputs that turn out to belong to the answer."""
        if self._part is Part.ANALYSIS:
            self._add_to_analysis(output)
            return []
        self._held.append(output)
        if self._held_header_size is not None:
            return self._add_to_commentary(output, self._held_header_size)
        self._add_to_header(output)
        return []

    def replay(self, tokens: list[int], *, has_answer: bool) -> None:
        """Restore the tokens of an earlier attempt."""
        self._append(tokens)
        if has_answer:
            self._part = Part.ANSWER

    def _add_to_analysis(self, output: Output) -> None:
        form = self._format
        if output.token == form.end and not self._plan.must_call:
            self._append([form.end])
        elif output.token in form.control_tokens or output.finish_reason == "stop":
            self._close_analysis()
        else:
            self._append([output.token])
            if not self._has_room_for(1):
                self._close_analysis()

    def _close_analysis(self) -> None:
        """End the analysis. A model that may call a function writes the next header itself."""
        form, plan = self._format, self._plan
        header = [] if plan.functions or plan.must_call else form.final_header
        self._force([form.end, *form.role, *header])

    def _add_to_header(self, output: Output) -> None:
        form, header = self._format, [each.token for each in self._held]
        if output.token == form.message:
            self._judge_header(header)
        elif output.finish_reason == "length" and self._plan.functions:
            # This may be a call that ran out of tokens, so it must not become a text answer.
            self._accept_held()
        elif output.finish_reason or output.token == form.end or len(header) >= MAX_HEADER_TOKENS:
            self._replace_header()

    def _judge_header(self, header: list[int]) -> None:
        plan, written = self._plan, self.tokens[self._message_start :] + header
        part, callee = self._read_header(written)
        if callee or (part is Part.ANALYSIS and self._has_room_for(len(header) + 1)):
            self._accept_held()
        elif part is Part.PREAMBLE and plan.functions:
            self._held_header_size = len(header)
        elif part is not Part.ANSWER:
            self._replace_header()
        elif header == self._missing_role() + self._format.final_header and not plan.must_call:
            self._accept_held()
        else:
            self._force_answer()

    def _add_to_commentary(self, output: Output, header_size: int) -> list[Output]:
        """Commentary is a preamble if another message follows it. Otherwise it is the answer."""
        if output.token == self._format.end:
            self._accept_held()
        elif output.finish_reason or output.token in self._format.control_tokens:
            body = self._held[header_size:]
            self._force_answer()
            if output.finish_reason and not self._plan.answer.has_rules:
                self.needs_restart = False
                return body
        return []

    def _replace_header(self) -> None:
        """Open the message that the model should have: its first analysis, or else its answer."""
        header = self._missing_role() + self._format.analysis_header
        if not (self.tokens or self._plan.must_call) and self._has_room_for(len(header) + 1):
            self._force(header)
        else:
            self._force_answer()

    def _force_answer(self) -> None:
        header = [] if self._plan.must_call else self._format.final_header
        self._force(self._missing_role() + header)
        self._part = Part.ANSWER

    def _missing_role(self) -> list[int]:
        is_begun = len(self.tokens) > self._message_start if self.tokens else self._plan.has_role
        return [] if is_begun else self._format.role

    def _has_room_for(self, num_tokens: int) -> bool:
        return len(self.tokens) + num_tokens + self._format.closing_size <= self._plan.budget

    def _accept_held(self) -> None:
        self._append([each.token for each in self._held])
        self._held, self._held_header_size = [], None
        self.needs_restart = self.is_over and self._plan.answer.has_rules

    def _force(self, tokens: list[int]) -> None:
        self._append(tokens[: self._plan.max_tokens - len(self.tokens)])
        self._held, self._held_header_size, self.needs_restart = [], None, True

    def _read_header(self, header: list[int]) -> tuple[Part | None, str | None]:
        """Return what a header opens, or None if it is not valid, and the function that it calls.

        The recipient may stand before or after the channel, and models call on any channel.
        """
        text = self._format.decode_header(header)
        if "to=" in text:
            for name in sorted(self._plan.functions, key=len, reverse=True):
                if re.search(rf"to=(functions\.)?{re.escape(name)}(\s|<\|)", text):
                    return Part.ANSWER, name
            return None, None
        parts = {"analysis": Part.ANALYSIS, "commentary": Part.PREAMBLE, "final": Part.ANSWER}
        return parts.get(channel[1]) if (channel := CHANNEL.search(text)) else None, None

    def _append(self, tokens: list[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            if self._part in (Part.ANALYSIS, Part.PREAMBLE):
                if token == self._format.end:
                    self._end_message()
                else:
                    self._detokenizer.append(token)
            elif token == self._format.message:
                part, self._callee = self._read_header(self.tokens[self._message_start :])
                self._part = part or Part.ANSWER

    def _end_message(self) -> None:
        text = self._detokenizer.read(final=True)
        # An answer with a format can have no other text beside it, so its preamble is reasoning.
        if self._part is Part.ANALYSIS or self._plan.answer.has_format:
            self._text += f"{text}\n\n"
            self._num_ended_analysis_tokens += len(self.tokens) - self._message_start
        elif text:
            self._preambles.append(text)
        self._part = Part.ANSWER if self._plan.must_call else Part.HEADER
        self._message_start = len(self.tokens)
