"""One of a job's answers, from tokens to text.

What it has ready to stream depends on its tokens alone. So a worker that replays those that were
stored knows exactly what has been sent.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_worker.engine.request import Output
from gpu_worker.text.detokenizer import Detokenizer
from gpu_worker.text.logprobs import Scored, score_prompt
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import ParsedToolCall, ToolCallParser, before_start_of
from jobs.model.attempt import ChoiceProgress
from jobs.model.bodies.base import GenerationBody


class Prompt(NamedTuple):
    tokens: list[int]
    is_continued: bool = False  # the answer's first token is decoded as part of its text
    echo: str | None = None  # it, as the answer is to repeat it


class Piece(NamedTuple):
    """Some of a choice, or all."""

    choice: int
    is_first: bool
    text: str
    scored: list[Scored] | None
    calls: list[ParsedToolCall]
    finish_reason: str | None


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        body: GenerationBody,
        tokenizer: Tokenizer,
        calls: ToolCallParser | None,
    ) -> None:
        self.index, self.prompt = index, prompt
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cached_tokens: int | None = None
        self._is_scored = body.num_top_logprobs is not None
        self.scores_prompt = self._is_scored and prompt.echo is not None
        self._body, self._tokenizer, self._calls = body, tokenizer, calls
        self._reads_each_token = bool(body.stop) or body.stream or self._is_scored
        self._detokenizer = Detokenizer(
            tokenizer.decode, prompt.tokens if prompt.is_continued else []
        )
        self._text, self._was_cut = "", False
        self._offsets: list[int] = []  # in the text, of each token but an end token
        self._logprobs: list[Any] = []  # those of the prompt, if it is scored, and then one a token
        self._sent_tokens = self._sent_logprobs = self._sent_text = 0

    def take(self, output: Output) -> None:
        self.cached_tokens = output.cached_tokens
        self._logprobs += output.logprobs
        if self._body.token_limit == 0:  # the engine cannot read a prompt without adding a token
            self.finish_reason = "length"
        else:
            self._append(output.token, output.finish_reason)

    def replay(self, progress: ChoiceProgress) -> None:
        self._logprobs += progress.logprobs
        for token in progress.tokens[:-1]:
            self._append(token, None)
        for token in progress.tokens[-1:]:
            self._append(token, self._engines_reason(progress))
        self.finish_reason = progress.finish_reason
        self._mark_sent(self._sure_length())

    def progress(self) -> ChoiceProgress:
        return ChoiceProgress(
            self.index, self.tokens.copy(), self._logprobs.copy(), self.finish_reason
        )

    def whole(self) -> Piece:
        return self._piece(0, len(self._text), is_first=True)

    def take_news(self) -> tuple[Piece, ChoiceProgress] | None:
        """What can be streamed and has not been."""
        end = self._sure_length()
        if end <= self._sent_text and not self.finish_reason:
            return None
        piece = self._piece(self._sent_text, end, is_first=self._sent_tokens == 0)
        tokens, logprobs = self.tokens[self._sent_tokens :], self._logprobs[self._sent_logprobs :]
        self._mark_sent(end)
        return piece, ChoiceProgress(self.index, tokens, logprobs, self.finish_reason)

    def _append(self, token: int, reason: str | None) -> None:
        self.tokens.append(token)
        if reason != "stop":  # an end token is counted, but is no part of the text
            self._detokenizer.append(token)
            self._offsets.append(len(self._text))
        if reason or self._reads_each_token:
            searched = len(self._text)
            self._text += self._detokenizer.read(final=reason is not None)
            if (cut := self._find_stop(searched)) is not None:
                self._text, self._was_cut, reason = self._text[:cut], True, "stop"
        self.finish_reason = reason

    def _engines_reason(self, progress: ChoiceProgress) -> str | None:
        """That for a stop string was ours."""
        if (
            progress.finish_reason == "stop"
            and progress.tokens[-1] not in self._tokenizer.end_tokens
        ):
            return "length"
        return progress.finish_reason

    def _find_stop(self, searched: int) -> int | None:
        stops = self._body.stop
        starts = (self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in stops)
        return min((start for start in starts if start >= 0), default=None)

    def _sure_length(self) -> int:
        """Of the text that can turn out to be no stop string and no call."""
        ends = (before_start_of(stop, self._text) for stop in self._body.stop)
        end = min(ends, default=len(self._text))
        return self._calls.sure_content(self._text[:end]) if self._calls else end

    def _mark_sent(self, end: int) -> None:
        self._sent_tokens, self._sent_logprobs = len(self.tokens), len(self._logprobs)
        self._sent_text = end

    def _piece(self, start: int, end: int, *, is_first: bool) -> Piece:
        text, calls, reason = self._text[start:end], list[ParsedToolCall](), self.finish_reason
        if reason:
            content, calls = self._calls.split(self._text) if self._calls else (self._text, [])
            text, end = content[start:], len(self._text)
        echo = (self.prompt.echo or "") if is_first else ""
        scored = self._scored(start, end, is_first=is_first) if self._is_scored else None
        reason = "tool_calls" if calls and reason == "stop" else reason
        return Piece(self.index, is_first, echo + text, scored, calls, reason)

    def _scored(self, start: int, end: int, *, is_first: bool) -> list[Scored]:
        """Of the tokens that start within that text. Those of a stop string are left out."""
        echo, of_prompt = self.prompt.echo or "", self.scores_prompt * (len(self.prompt.tokens) - 1)
        echoed: Sequence[Scored] = ()
        if self.scores_prompt and is_first:
            scores = self._logprobs[:of_prompt]
            echoed = score_prompt(self.prompt.tokens, echo, scores, self._tokenizer)
        is_whole = self.finish_reason and not self._was_cut
        last = len(self._offsets) if is_whole else bisect_left(self._offsets, end)
        own = (
            Scored(self.tokens[i], len(echo) + self._offsets[i], *self._logprobs[of_prompt + i])
            for i in range(bisect_left(self._offsets, start), last)
        )
        return [*echoed, *own]
