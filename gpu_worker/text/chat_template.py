"""Renders a conversation as a prompt, with the model's chat template."""

import contextlib
import inspect
import json
from collections.abc import Sequence
from typing import Any

from gpu_worker.engine.errors import RequestError
from gpu_worker.text.tool_calls import HERMES, LLAMA_3, ToolCallFormat
from jobs.model.bodies.chat import Function
from jobs.model.bodies.messages import Message, ToolCall
from jobs.model.job import Json

PROBE_FUNCTION = Function(name="a_probing_function", description="", parameters={"properties": {}})
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer = tokenizer
        # transformers takes template variables as keyword arguments, next to its own parameters.
        # A request may not set those parameters: `chat_template` would replace the template itself.
        renderers = tokenizer.apply_chat_template, render_jinja_template
        self._reserved = {"messages", "self"}.union(
            *(inspect.signature(f).parameters for f in renderers)
        )
        self._supports_tools, probe_prompt = True, ""
        # Rendering a dummy conversation with one tool shows whether the template supports tools,
        # and compiles the template before the first job needs it.
        with contextlib.suppress(RequestError):
            probe_prompt = self.render(
                [Message.read({"role": "user", "content": "?"})], [PROBE_FUNCTION]
            )
        self._supports_tools = PROBE_FUNCTION.name in probe_prompt
        self.call_format = _detect_call_format(probe_prompt) if self._supports_tools else None

    def render(
        self,
        messages: list[Message],
        functions: Sequence[Function] = (),
        variables: Json | None = None,
    ) -> str:
        """Return the prompt. If the template lacks tool support, put tools and calls in as text."""
        if not self._tokenizer.chat_template:
            message = "This model has no chat template; use /v1/completions."
            raise RequestError("no_chat_template", message)
        if taken := self._reserved.intersection(variables or ()):
            message = f"chat_template_kwargs cannot set {min(taken)}."
            raise RequestError("invalid_value", message)
        conversation = list(map(self._as_template_message, messages))
        tools = list(map(_as_tool, functions))
        if tools and not self._supports_tools:
            described = "\n".join(json.dumps(t["function"], ensure_ascii=False) for t in tools)
            conversation[-1]["content"] += (
                f"\n\nAnswer by calling a function, in JSON:\n{described}"
            )
        try:
            options = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
            return str(
                self._tokenizer.apply_chat_template(conversation, **options, **variables or {})
            )
        except Exception as error:  # A template is a program, so it may raise any exception.
            message = f"The model's chat template refused the messages: {error}"
            raise RequestError("invalid_prompt", message) from error

    def _as_template_message(self, message: Message) -> Json:
        role = "system" if message.role == "developer" else message.role
        entry: Json = {"role": role, "content": message.text}
        calls = list(map(_as_call, message.tool_calls))
        if not self._supports_tools:
            entry["content"] += "\n".join(
                json.dumps(c["function"], ensure_ascii=False) for c in calls
            )
            calls = []
        optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
        return entry | {name: value for name, value in optional.items() if value}


def _detect_call_format(prompt: str) -> ToolCallFormat | None:
    # A template with "<function=" is not Hermes: it has the same tags, but XML inside, not JSON.
    if HERMES.opening in prompt and "<function=" not in prompt:
        return HERMES
    return LLAMA_3 if "<|start_header_id|>" in prompt else None


def _as_tool(function: Function) -> Json:
    described = {"name": function.name, "description": function.description or ""}
    return {
        "type": "function",
        "function": described | {"parameters": function.parameters or NO_PARAMETERS},
    }


def _as_call(call: ToolCall) -> Json:
    """Return the tool call, with its JSON arguments parsed if possible, as templates expect."""
    entry = call.model_dump()
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(call.function.arguments)
        # Encoding fails on a lone surrogate, in which case the arguments stay an escaped string.
        json.dumps(arguments, ensure_ascii=False).encode()
        entry["function"]["arguments"] = arguments
    return entry
