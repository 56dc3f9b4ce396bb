"""What differs between endpoints: how a body becomes prompts, and how text becomes a response."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from gpu_worker.engine.errors import RequestError, require_known_tokens
from gpu_worker.text import logprobs
from gpu_worker.text.choice import ChoiceSpan, Prompt
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.structured_output import format_grammar, tools_grammar
from gpu_worker.text.tool_calls import PLAIN, ToolCallParser
from jobs.model import responses_api
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.chat import ChatBody
from jobs.model.bodies.completions import CompletionBody
from jobs.model.bodies.inputs import Input
from jobs.model.bodies.responses import ResponseBody
from jobs.model.job import Json
from jobs.model.usage import Usage

AnyBody = TypeVar("AnyBody", bound=GenerationBody)


class GenerationInput(NamedTuple):
    prompts: list[Prompt]
    grammar: str | None
    tool_parser: ToolCallParser | None = None


class Endpoint(ABC, Generic[AnyBody]):
    default_max_tokens: ClassVar[int | None] = None

    def __init__(self, job_id: str, body: AnyBody, model: LoadedModel) -> None:
        self._job_id, self._body, self._model = job_id, body, model
        self._tokenizer = model.tokenizer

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


class ChatCompletions(Endpoint[ChatBody]):
    def build_input(self) -> GenerationInput:
        body, template = self._body, self._tokenizer.template
        offered = [tool.function for tool in body.tools] if body.functions else []
        text = template.render(body.messages, offered, body.chat_template_kwargs)
        prompts = [Prompt(self._tokenizer.encode_chat(text))]
        if not offered:
            return GenerationInput(prompts, format_grammar(body))
        if body.tool_choice == "auto" and not template.call_format:
            raise RequestError(
                "tools_not_supported",
                "This model's chat template has no tools in the Hermes, Qwen or Llama 3 format, so "
                "it cannot choose whether to call one. Set tool_choice to required, or name one.",
            )
        call_format = template.call_format or PLAIN
        parser = ToolCallParser(call_format, [function.name for function in body.functions])
        return GenerationInput(prompts, tools_grammar(body, call_format, self._tokenizer), parser)

    def delta(self, span: ChoiceSpan) -> Json:
        delta: Json = {"role": "assistant"} if span.is_first else {}
        if span.text or (span.is_first and not span.calls):
            delta["content"] = span.text
        if calls := self._calls(span):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        return self._choice(span, delta=delta)

    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json:
        whole = [self._choice(span, message=self._message(span)) for span in choices]
        return self._completion("chatcmpl", "chat.completion", whole, usage)

    def _message(self, span: ChoiceSpan) -> Json:
        message = {"role": "assistant", "content": span.text, "refusal": None}
        if calls := self._calls(span):
            return message | {"content": span.text or None, "tool_calls": calls}
        return message

    def _calls(self, span: ChoiceSpan) -> list[Json]:
        stem = f"call_{self._job_id[-24:]}_{span.choice}"
        return [
            {"id": f"{stem}_{number}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(
                span.calls[: None if self._body.parallel_tool_calls else 1]
            )
        ]

    def _choice(self, span: ChoiceSpan, **content: Json) -> Json:
        scores = None if span.scored is None else logprobs.for_chat(span.scored, self._tokenizer)
        return _choice(span, content, scores)


class Completions(Endpoint[CompletionBody]):
    default_max_tokens = 16  # This is OpenAI's default for /v1/completions.

    def build_input(self) -> GenerationInput:
        return GenerationInput(
            list(map(self._prompt, self._body.prompts)), format_grammar(self._body)
        )

    def delta(self, span: ChoiceSpan) -> Json:
        scored, tokenizer = span.scored, self._tokenizer
        scores = None if scored is None else logprobs.for_completions(scored, tokenizer)
        return _choice(span, {"text": span.text}, scores)

    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json:
        return self._completion("cmpl", "text_completion", list(map(self.delta, choices)), usage)

    def _prompt(self, given: Input) -> Prompt:
        echoes = self._body.echo
        if isinstance(given, str):
            return Prompt(self._tokenizer.encode_text(given), True, given if echoes else None)
        require_known_tokens(given, self._tokenizer.vocab_size)
        return Prompt(given, True, self._tokenizer.decode(given) if echoes else None)


class Responses(Endpoint[ResponseBody]):
    def build_input(self) -> GenerationInput:
        text = self._tokenizer.template.render(self._body.messages)
        return GenerationInput(
            [Prompt(self._tokenizer.encode_chat(text))], format_grammar(self._body)
        )

    def delta(self, span: ChoiceSpan) -> Json:
        return {"text": span.text}

    def response(self, choices: list[ChoiceSpan], usage: Usage) -> Json:
        (span,) = choices
        status = "incomplete" if span.finish_reason == "length" else "completed"
        return responses_api.response_object(self._job_id, self._model.name, self._body, status) | {
            "created_at": int(time.time()),
            "output": [responses_api.message_item(self._job_id, status, span.text)],
            "usage": usage.for_responses(),
        }


def _choice(span: ChoiceSpan, content: Json, scores: Json | None) -> Json:
    return {
        "index": span.choice,
        **content,
        "logprobs": scores,
        "finish_reason": span.finish_reason,
    }


ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    responses_api.ENDPOINT: Responses,
}
