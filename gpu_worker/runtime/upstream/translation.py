"""Turns a job's body into the server's request, and the server's reply into the job's result."""

import contextlib
import json
import time
from typing import Any

from gpu_worker.runtime.upstream.errors import ServerFault
from gpu_worker.runtime.upstream.replies import CHAT, EMBEDDINGS
from gpu_worker.runtime.upstream.source import UpstreamConfig
from jobs.model import responses_api
from jobs.model.attempt import Claim
from jobs.model.bodies import PASS_THROUGH_BODIES
from jobs.model.bodies.pass_through import (
    TOKEN_LIMITS,
    PassThroughBody,
    PassThroughEncoderBody,
    PassThroughResponseBody,
)
from jobs.model.bodies.responses_as_chat import chat_request
from jobs.model.job import Json
from jobs.model.usage import Usage

INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
LABEL_FIELDS = ("choice", "choice_probabilities")


class Translator:
    """Passes a body and its reply through, and changes only the model's name and the reply's id."""

    def __init__(self, claim: Claim, body: PassThroughBody, model: str) -> None:
        self.endpoint, self.is_streamed = claim.endpoint, body.is_streamed
        self._job_id, self._given, self._body = claim.attempt.job_id, claim.body, body
        self._model, self.token_limit = model, body.token_limit
        self._generates = not isinstance(body, PassThroughEncoderBody)

    def request(self, remote: str, config: UpstreamConfig) -> Json:
        request = self._fields() | {"model": remote}
        request.pop("stream", None)
        # vLLM refuses `stream_options` without `stream`, which a line of a batch has lost.
        options = request.pop("stream_options", None)
        if self.is_streamed:
            options = options if isinstance(options, dict) else {}
            request |= {"stream": True, "stream_options": options | {"include_usage": True}}
        if (
            config.default_max_tokens
            and self._generates
            and self._body.given.keys().isdisjoint(TOKEN_LIMITS)
        ):
            request["max_tokens"] = config.default_max_tokens
        if config.reasoning_effort and self.endpoint == CHAT and not _sets_reasoning(request):
            request["reasoning_effort"] = config.reasoning_effort
        return request

    def delta(self, choice: Json) -> Json | None:
        """Return what to store for one streamed piece of a choice, if anything."""
        return choice

    def result(self, reply: Json) -> Json:
        if self.endpoint == EMBEDDINGS:
            inputs = self._given.get("input")
            is_several = isinstance(inputs, list) and all(isinstance(i, str | list) for i in inputs)
            if is_several and len(reply["data"]) != len(self._given["input"]):
                raise ServerFault("did not send one embedding for each input")
        elif self._generates:
            prefix = "chatcmpl" if self.endpoint == CHAT else "cmpl"
            reply["id"] = f"{prefix}-{self._job_id.removeprefix('job_')}"
        return reply | {"model": self._model}

    def _fields(self) -> Json:
        return self._given


class ResponsesTranslator(Translator):
    """Runs a request to the Responses API as a chat completion."""

    _body: PassThroughResponseBody

    def __init__(self, claim: Claim, body: PassThroughResponseBody, model: str) -> None:
        super().__init__(claim, body, model)
        self.endpoint = CHAT

    def delta(self, choice: Json) -> Json | None:
        return _texts_of(choice.get("delta") or {}) or None

    def result(self, reply: Json) -> Json:
        choice, job_id = reply["choices"][0], self._job_id
        reason = INCOMPLETE_REASONS.get(str(choice.get("finish_reason")))
        status, texts = "incomplete" if reason else "completed", _texts_of(choice["message"])
        reasoning, text = texts.get("reasoning", ""), texts.get("text", "")
        calls = _calls_of(choice["message"])
        extras = {name: reply[name] for name in reply.keys() - {"choices", "created"}}
        if self._given.get("choice_probabilities"):
            extras["choice_probabilities"] = choice.get("choice_probabilities")
        return {
            **extras,
            **responses_api.response_object(job_id, self._model, self._body, status),
            "created_at": int(time.time()),
            "incomplete_details": reason and {"reason": reason},
            "output": responses_api.output_items(job_id, status, reasoning, text, calls),
            "usage": Usage.of(reply).for_responses(),
        }

    def _fields(self) -> Json:
        return chat_request(self._body.given)


class LabelTranslator(Translator):
    """Runs a chat with `choice_probabilities` on a server that has neither them nor `choice`.

    A JSON schema is the one way to limit an answer that all servers know.
    """

    def result(self, reply: Json) -> Json:
        options = self._given["choice"]
        for choice in reply["choices"]:
            message, choice["choice_probabilities"] = choice["message"], None
            # An answer that was cut off, or that ignores the schema, is left as it is.
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                if (label := json.loads(message["content"])["answer"]) in options:
                    message["content"] = label
        return super().result(reply)

    def _fields(self) -> Json:
        fields = {name: value for name, value in self._given.items() if name not in LABEL_FIELDS}
        schema = {
            "type": "object",
            "properties": {"answer": {"type": "string", "enum": self._given["choice"]}},
            "required": ["answer"],
            "additionalProperties": False,
        }
        named = {"name": "label", "schema": schema, "strict": True}
        return fields | {"response_format": {"type": "json_schema", "json_schema": named}}


def translator_for(claim: Claim, model: str, *, is_headrace: bool) -> Translator:
    """Return the translator for a job's endpoint, or raise Refusal for a bad body."""
    body = PASS_THROUGH_BODIES[claim.endpoint].read(claim.body, at=("body",))
    if isinstance(body, PassThroughResponseBody):
        return ResponsesTranslator(claim, body, model)
    wants_label = claim.endpoint == CHAT and all(map(body.given.get, LABEL_FIELDS))
    if wants_label and not (is_headrace or body.is_streamed):
        return LabelTranslator(claim, body, model)
    return Translator(claim, body, model)


def _sets_reasoning(request: Json) -> bool:
    variables = request.get("chat_template_kwargs")
    has_switch = isinstance(variables, dict) and "enable_thinking" in variables
    return has_switch or bool(request.get("reasoning_effort") or request.get("reasoning"))


def _texts_of(message: Json) -> dict[str, str]:
    """Return the `reasoning` and the `text` of a message or a delta, where it has them."""
    texts = {
        "reasoning": message.get("reasoning_content") or message.get("reasoning"),
        "text": message.get("content") or message.get("refusal"),
    }
    if not all(isinstance(text or "", str) for text in texts.values()):
        raise ServerFault("sent a message whose content is not text")
    return {name: text for name, text in texts.items() if text}


def _calls_of(message: Json) -> list[Json]:
    calls = message.get("tool_calls") or []
    return list(map(_checked_call, calls if isinstance(calls, list) else [calls]))


def _checked_call(call: Any) -> Json:
    match call:
        case {"function": {"name": str(), "arguments": str()}}:
            return dict(call)
    raise ServerFault("sent a tool call that is not in OpenAI's format")
