"""One choice of a completion: its tokens, its text, and how much of it has been streamed.

The text that is ready to stream depends only on the tokens so far. So a worker that replays the
stored tokens knows exactly what text has already been sent.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_worker.engine.request import Output, PromptImage
from gpu_worker.text.detokenizer import Detokenizer
from gpu_worker.text.harmony import HarmonyPlan
from gpu_worker.text.logprobs import ScoredToken, score_prompt
from gpu_worker.text.reasoning import AnswerMarkup, ReasoningPlan
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import (
    HARMONY,
    ParsedToolCall,
    ToolCallParser,
    length_before_partial_match,
)
from jobs.model.attempt import ChoiceProgress
from jobs.model.bodies.base import GenerationBody


class Prompt(NamedTuple):
    tokens: list[int]
    # If the answer continues the prompt's text, the prompt is the context for detokenizing it.
    is_continued: bool = False
    # With `echo`, this is the prompt's text, which the response repeats before the answer.
    echo: str | None = None
    reasoning: ReasoningPlan | HarmonyPlan | None = None
    markup: AnswerMarkup = AnswerMarkup()
    images: tuple[PromptImage, ...] = ()


class ChoiceSpan(NamedTuple):
    """A span of one choice: a streamed chunk, or the whole choice."""

    choice: int
    is_first: bool
    reasoning: str
    text: str
    scored: list[ScoredToken] | None
    calls: list[ParsedToolCall]
    finish_reason: str | None
    # Only a span that ends its choice has the probabilities of the options.
    probabilities: dict[str, float] | None


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        body: GenerationBody,
        tokenizer: Tokenizer,
        tool_parser: ToolCallParser | None,
    ) -> None:
        self.index, self.prompt = index, prompt
        self.reasoning = prompt.reasoning.begin() if prompt.reasoning else None
        # These are the tokens of the answer, which follow those of any reasoning.
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cached_tokens: int | None = None
        self.probabilities: dict[str, float] | None = None
        self._has_logprobs = body.num_top_logprobs is not None
        self.scores_prompt = self._has_logprobs and prompt.echo is not None
        self._body, self._tokenizer, self._tool_parser = body, tokenizer, tool_parser
        self._decodes_each_token = bool(body.stop) or body.stream or self._has_logprobs
        decode = tokenizer.decoder(tool_parser.format.tags) if tool_parser else tokenizer.decode
        context = prompt.tokens if prompt.is_continued else []
        self._detokenizer = Detokenizer(decode, context, prompt.markup.hidden_between)
        markup_ends = () if body.ignore_eos else prompt.markup.end_tokens
        self.stop_tokens = frozenset([*body.stop_token_ids, *markup_ends])
        self._text, self._has_begun, self._hit_stop_string = "", False, False
        # This holds where each generated token starts in `_text`. An end token has no entry.
        self._offsets: list[int] = []
        # The prompt's logprobs come first, if it is scored, then one for each generated token.
        self._logprobs: list[Any] = []
        self._sent_tokens = self._sent_logprobs = self._sent_text = 0
        self._sent_reasoning_tokens = self._sent_reasoning = 0

    @property
    def reasoning_tokens(self) -> list[int]:
        return self.reasoning.tokens if self.reasoning else []

    @property
    def is_reasoning(self) -> bool:
        return self.reasoning is not None and not self.reasoning.is_over

    @property
    def num_used_tokens(self) -> int:
        """Return how many tokens count towards the usage and `max_tokens`."""
        return len(self.tokens) + (self.reasoning.num_counted_tokens if self.reasoning else 0)

    @property
    def num_reasoning_tokens(self) -> int:
        """Return how many of the used tokens are reported as reasoning."""
        return self.reasoning.num_reasoning_tokens if self.reasoning else 0

    @property
    def callee(self) -> str | None:
        """Return the function whose arguments the answer is, if a header has named it."""
        return self.reasoning.answer_start.callee if self.reasoning else None

    def add_output(self, output: Output) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = output.cached_tokens
        if self.reasoning and self.is_reasoning:
            for answered in self.reasoning.add(output):
                if not self.finish_reason:
                    self._add_to_answer(answered)
        else:
            self._add_to_answer(output)

    def replay(self, progress: ChoiceProgress) -> None:
        """Restore the tokens of an earlier attempt, and treat their text as already streamed."""
        self._logprobs += progress.logprobs
        answer_start = progress.num_reasoning_tokens or 0
        tokens = progress.tokens[answer_start:]
        if self.reasoning:
            thoughts = progress.tokens[:answer_start]
            self.reasoning.replay(thoughts, has_answer=bool(tokens or self.tokens))
        for token in tokens[:-1]:
            self._append(token, None)
        for token in tokens[-1:]:
            self._append(token, self._replay_reason(progress))
        self.finish_reason = progress.finish_reason
        self._mark_sent(self._reasoning_text(), self._streamable_length())

    def progress(self) -> ChoiceProgress:
        return self._progress_after(0, 0, 0)

    def whole(self) -> ChoiceSpan:
        return self._span(self._reasoning_text(), 0, len(self._text), is_first=True)

    def take_unsent(self) -> tuple[ChoiceSpan, ChoiceProgress] | None:
        """Return the next chunk to stream and the unsent tokens, or None if no chunk is ready."""
        reasoning, end = self._reasoning_text(), self._streamable_length()
        new_reasoning = reasoning[self._sent_reasoning :]
        if end <= self._sent_text and not (new_reasoning or self.finish_reason):
            return None
        sent = self._sent_reasoning_tokens, self._sent_tokens, self._sent_logprobs
        span = self._span(new_reasoning, self._sent_text, end, is_first=not any(sent))
        self._mark_sent(reasoning, end)
        return span, self._progress_after(*sent)

    def _progress_after(self, reasoning_tokens: int, tokens: int, logprobs: int) -> ChoiceProgress:
        thoughts = self.reasoning_tokens[reasoning_tokens:]
        return ChoiceProgress(
            choice=self.index,
            tokens=thoughts + self.tokens[tokens:],
            logprobs=self._logprobs[logprobs:],
            finish_reason=self.finish_reason,
            num_reasoning_tokens=len(thoughts),
        )

    def _reasoning_text(self) -> str:
        return self.reasoning.text(is_final=bool(self.finish_reason)) if self.reasoning else ""

    def _add_to_answer(self, output: Output) -> None:
        self._logprobs += output.logprobs
        # The engine always generates a token, so with max_tokens=0 that token is discarded.
        if self._body.token_limit == 0:
            self.finish_reason = "length"
        else:
            self._append(output.token, output.finish_reason)

    def _begin_text(self) -> None:
        """Start the text with what the model has written of its answer before the first token."""
        if self._has_begun or not self.reasoning:
            return
        start = self.reasoning.answer_start
        self._has_begun, self._text = True, start.preamble
        if start.callee:
            self._text += HARMONY.head(start.callee)
        elif start.is_text and self._tool_parser and self._tool_parser.format is HARMONY:
            self._tool_parser = None

    def _append(self, token: int, reason: str | None) -> None:
        self._begin_text()
        self.tokens.append(token)
        reason = "stop" if token in self.stop_tokens else reason
        if reason != "stop":  # An end token counts towards usage, but is not part of the text.
            self._detokenizer.append(token)
            self._offsets.append(len(self._text))
        if reason or self._decodes_each_token:
            searched = len(self._text)
            self._text += self._detokenizer.read(final=reason is not None)
            if (cut := self._find_stop(searched)) is not None:
                self._text, self._hit_stop_string, reason = self._text[:cut], True, "stop"
        self.finish_reason = reason

    def _replay_reason(self, progress: ChoiceProgress) -> str | None:
        """Return the finish reason with which to replay the last saved token.

        "stop" would mark that token as an end token, and drop its text. So if a stop string ended
        the choice, the token is replayed with "length", and the stop string is detected again.
        """
        if (
            progress.finish_reason == "stop"
            and progress.tokens[-1] not in self._tokenizer.end_tokens
        ):
            return "length"
        return progress.finish_reason

    def _find_stop(self, searched: int) -> int | None:
        stops = self._body.stop if len(self.tokens) > self._body.min_tokens else ()
        starts = (self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in stops)
        return min((start for start in starts if start >= 0), default=None)

    def _streamable_length(self) -> int:
        """Return how much of the text is safe to stream: no possible stop string or tool call."""
        ends = (length_before_partial_match(stop, self._text) for stop in self._body.stop)
        end = min(ends, default=len(self._text))
        return self._tool_parser.content_length(self._text[:end]) if self._tool_parser else end

    def _mark_sent(self, reasoning: str, end: int) -> None:
        self._sent_reasoning_tokens = len(self.reasoning_tokens)
        self._sent_reasoning = len(reasoning)
        self._sent_tokens, self._sent_logprobs = len(self.tokens), len(self._logprobs)
        self._sent_text = end

    def _span(self, reasoning: str, start: int, end: int, *, is_first: bool) -> ChoiceSpan:
        text, calls, reason = self._text[start:end], list[ParsedToolCall](), self.finish_reason
        if reason:
            self._begin_text()
            content, calls = (
                self._tool_parser.split(self._text) if self._tool_parser else (self._text, [])
            )
            text, end = content[start:], len(self._text)
        echo = (self.prompt.echo or "") if is_first else ""
        scored = self._span_logprobs(start, end, is_first=is_first) if self._has_logprobs else None
        reason = "tool_calls" if calls and reason == "stop" else reason
        probabilities = self.probabilities if reason else None
        return ChoiceSpan(
            self.index, is_first, reasoning, echo + text, scored, calls, reason, probabilities
        )

    def _span_logprobs(self, start: int, end: int, *, is_first: bool) -> list[ScoredToken]:
        """Return the logprobs of the tokens that start in this span, after any echoed prompt's."""
        echo = self.prompt.echo or ""
        prompt_count = len(self.prompt.tokens) - 1 if self.scores_prompt else 0
        echoed: Sequence[ScoredToken] = ()
        if self.scores_prompt and is_first:
            scores = self._logprobs[:prompt_count]
            echoed = score_prompt(self.prompt.tokens, echo, scores, self._tokenizer)
        is_whole = self.finish_reason and not self._hit_stop_string
        last = len(self._offsets) if is_whole else bisect_left(self._offsets, end)
        generated = (
            ScoredToken(
                self.tokens[i], len(echo) + self._offsets[i], *self._logprobs[prompt_count + i]
            )
            for i in range(bisect_left(self._offsets, start), last)
        )
        return [*echoed, *generated]
