"""What differs between endpoints: how a body becomes prompts, and how text becomes a response."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from gpu_worker.engine.errors import RequestError, require_known_tokens, require_prompt_fits
from gpu_worker.text import logprobs
from gpu_worker.text.chat_prompt import ChatPromptWriter
from gpu_worker.text.choice import ChoiceSpan, Prompt
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.reasoning import AnswerMarkup, AnswerNeeds
from gpu_worker.text.structured_output import StructuredCalls, StructuredOutput
from gpu_worker.text.tool_calls import PLAIN, ToolCallParser
from jobs.model import responses_api
from jobs.model.attempt import Claim
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.conversation import ConversationBody
from jobs.model.bodies.inputs import Input
from jobs.model.bodies.responses import ResponseBody
from jobs.model.bodies.tools import ToolUse
from jobs.model.job import Json
from jobs.model.usage import Usage

AnyBody = TypeVar("AnyBody", bound=GenerationBody)
AnyConversation = TypeVar("AnyConversation", bound=ConversationBody)

# A result is held in memory and stored whole, so its size is limited.
MAX_RESULT_TOKENS = 16_000_000
# One logprob entry in a result takes about as much space as this many tokens of text.
TOKENS_PER_LOGPROB = 32
# A part of a structured answer is useless, so reasoning leaves it at least this many tokens.
MIN_STRUCTURED_TOKENS = 64


class GenerationInput(NamedTuple):
    prompts: list[Prompt]
    output: StructuredOutput
    tool_parser: ToolCallParser | None = None


class Endpoint(ABC, Generic[AnyBody]):
    default_max_tokens: ClassVar[int | None] = None

    def __init__(self, claim: Claim, body: AnyBody, model: LoadedModel) -> None:
        self._job_id, self._created_at = claim.attempt.job_id, claim.created_at
        self._body, self._model, self._tokenizer = body, model, model.tokenizer
        top = body.num_top_logprobs
        size_per_token = 1 if top is None else TOKENS_PER_LOGPROB * (top + 1)
        self.max_result_tokens = MAX_RESULT_TOKENS // size_per_token

    def max_tokens_after(self, prompt: list[int]) -> int:
        model = self._model
        defaults = model.default_max_tokens, self.default_max_tokens
        limits = self._body.token_limit, *defaults, model.defaults.get("max_tokens")
        limit: int = next((limit for limit in limits if limit is not None), model.max_length)
        share = self.max_result_tokens // self._body.num_choices
        return min(max(limit, 1), share, model.max_length - len(prompt))

    @abstractmethod
    def build_input(self) -> GenerationInput: ...

    @abstractmethod
    def delta(self, span: ChoiceSpan) -> Json:
        """Return the JSON for one streamed piece of a choice, which the API turns into events."""

    @abstractmethod
    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json: ...

    def _completion(self, id_prefix: str, kind: str, choices: list[Json], usage: Usage) -> Json:
        return {
            "id": f"{id_prefix}-{self._job_id.removeprefix('job_')}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model.name,
            "system_fingerprint": self._model.fingerprint,
            "choices": choices,
            "usage": usage.for_completions(),
        }

    def _choice(self, span: ChoiceSpan, content: Json, scores: Json | None) -> Json:
        ending = {"finish_reason": span.finish_reason, **self._probabilities(span)}
        return {"index": span.choice, **content, "logprobs": scores, **ending}

    def _probabilities(self, span: ChoiceSpan) -> Json:
        is_wanted = self._body.choice_probabilities and span.finish_reason
        return {"choice_probabilities": span.probabilities} if is_wanted else {}


class ConversationEndpoint(Endpoint[AnyConversation]):
    def build_input(self) -> GenerationInput:
        conversation = self._body.conversation
        output, parser = self._format_and_parser(conversation.tools)
        images = self._model.images_of(conversation)
        tokens, reasoning = ChatPromptWriter(
            model=self._model,
            conversation=conversation,
            images=images,
            options=self._body.reasoning_options,
            answer=self._needs_of(output),
            max_tokens_after=self.max_tokens_after,
            created_at=self._created_at,
            max_prompt_tokens=self._model.max_length,
        ).write()
        is_continued = conversation.ending == "in_message" and not reasoning
        form, must_call = self._model.reasoning_format, conversation.tools.is_required
        markup = form.markup(must_call=must_call) if form else AnswerMarkup()
        prompt = Prompt(tokens, is_continued, None, reasoning, markup, images.place(tokens))
        return GenerationInput([prompt], output, parser)

    def _needs_of(self, output: StructuredOutput) -> AnswerNeeds:
        body = self._body
        if output.grammar:
            # An option may be spelt with a token for each byte, and an end token follows it.
            most = max((len(option.encode()) + 1 for option in output.options), default=None)
            has_format = output.grammar_for(None) is not None
            return AnswerNeeds(
                has_rules=True,
                least_tokens=MIN_STRUCTURED_TOKENS,
                most_tokens=most,
                has_format=has_format,
            )
        rules = body.logit_bias, body.min_tokens, body.presence_penalty, body.frequency_penalty
        return AnswerNeeds(has_rules=any(rules), least_tokens=body.min_tokens)

    def _format_and_parser(self, tools: ToolUse) -> tuple[StructuredOutput, ToolCallParser | None]:
        wanted, schemas = self._body.output_format, self._model.schemas
        if not tools.allowed:
            return StructuredOutput(wanted, schemas), None
        if not ((call_format := self._tokenizer.template.call_format) or tools.is_required):
            raise RequestError(
                "tools_not_supported",
                "This model writes tool calls in a format that Headrace cannot read, so it cannot "
                "choose whether to call one. Set tool_choice to required, or name one.",
            )
        call_format = call_format or PLAIN
        output = StructuredCalls(wanted, schemas, tools, call_format, self._tokenizer)
        parameters = {function.name: function.parameters or {} for function, _ in tools.allowed}
        return output, ToolCallParser(call_format, parameters)

    def _calls(self, span: ChoiceSpan) -> list[Json]:
        stem = f"call_{self._job_id[-24:]}_{span.choice}"
        calls = span.calls if self._body.parallel_tool_calls else span.calls[:1]
        return [
            {"id": f"{stem}_{number}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(calls)
        ]


class ChatCompletions(ConversationEndpoint[ChatBody]):
    def delta(self, span: ChoiceSpan) -> Json:
        delta: Json = {"role": "assistant"} if span.is_first else {}
        if span.reasoning:
            delta["reasoning_content"] = span.reasoning
        if span.text or (span.is_first and not span.calls):
            delta["content"] = span.text
        if calls := self._calls(span):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        return self._chat_choice(span, delta=delta)

    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json:
        whole = [self._chat_choice(span, message=self._message(span)) for span in choices]
        return self._completion("chatcmpl", "chat.completion", whole, usage)

    def _message(self, span: ChoiceSpan) -> Json:
        message = {"role": "assistant", "content": span.text, "refusal": None}
        if span.reasoning or self._model.reasoning_format:
            message["reasoning_content"] = span.reasoning or None
        if calls := self._calls(span):
            return message | {"content": span.text or None, "tool_calls": calls}
        return message

    def _chat_choice(self, span: ChoiceSpan, **content: Json) -> Json:
        scores = None if span.scored is None else logprobs.for_chat(span.scored, self._tokenizer)
        return self._choice(span, content, scores)


class Completions(Endpoint[CompletionBody]):
    default_max_tokens = 16  # This is OpenAI's default for /v1/completions.

    def build_input(self) -> GenerationInput:
        output = StructuredOutput(self._body.output_format, self._model.schemas)
        return GenerationInput(list(map(self._prompt, self._body.prompts)), output)

    def delta(self, span: ChoiceSpan) -> Json:
        scored, tokenizer = span.scored, self._tokenizer
        scores = None if scored is None else logprobs.for_completions(scored, tokenizer)
        return self._choice(span, {"text": span.text}, scores)

    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json:
        return self._completion("cmpl", "text_completion", list(map(self.delta, choices)), usage)

    def _prompt(self, given: Input) -> Prompt:
        echoes, tokenizer, limit = self._body.echo, self._tokenizer, self._model.max_length
        tokens = tokenizer.encode_text(given, limit) if isinstance(given, str) else given
        # The engine checks this too, but only after all the job's prompts have been tokenized.
        require_prompt_fits(len(tokens), tokenizer.max_context, limit)
        if isinstance(given, str):
            return Prompt(tokens, True, given if echoes else None)
        require_known_tokens(tokens, tokenizer.vocab_size)
        return Prompt(tokens, True, tokenizer.decode(tokens) if echoes else None)


class Responses(ConversationEndpoint[ResponseBody]):
    def build_input(self) -> GenerationInput:
        if self._body.previous_response_id and not self._body.previous_items:
            message = "The response that previous_response_id names was not found."
            raise RequestError("previous_response_not_found", message)
        return super().build_input()

    def delta(self, span: ChoiceSpan) -> Json:
        """A field starts an output item in the stream, so leave out any that the result lacks."""
        has_message = span.text or (span.finish_reason and not span.calls)
        reasoning = {"reasoning": span.reasoning} if span.reasoning else {}
        return reasoning | ({"text": span.text} if has_message else {})

    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json:
        (span,) = choices
        status = "incomplete" if span.finish_reason == "length" else "completed"
        output = responses_api.output_items(
            self._job_id, status, span.reasoning, span.text, self._calls(span)
        )
        return responses_api.response_object(self._job_id, self._model.name, self._body, status) | {
            "created_at": int(time.time()),
            "output": output,
            "usage": usage.for_responses(),
            **self._probabilities(span),
        }


ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    responses_api.ENDPOINT: Responses,
}
