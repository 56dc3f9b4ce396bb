"""Writes a conversation as a model's prompt."""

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

PROBE = Function(name="a_probing_function", description="", parameters={"properties": {}})
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer = tokenizer
        # transformers takes variables among its own arguments, and one of those is a template.
        renderers = tokenizer.apply_chat_template, render_jinja_template
        self._reserved = {"messages", "self"}.union(
            *(inspect.signature(f).parameters for f in renderers)
        )
        self._knows_tools, shown = True, ""
        with contextlib.suppress(RequestError):  # it also compiles it, ahead of the first job
            shown = self.render([Message.read({"role": "user", "content": "?"})], [PROBE])
        self._knows_tools = PROBE.name in shown
        self.call_format = _format_asked_for(shown) if self._knows_tools else None

    def render(
        self,
        messages: list[Message],
        functions: Sequence[Function] = (),
        variables: Json | None = None,
    ) -> str:
        """Where the template knows no tools, they and their calls are written into the text."""
        if not self._tokenizer.chat_template:
            message = "This model has no chat template; use /v1/completions."
            raise RequestError("no_chat_template", message)
        if taken := self._reserved.intersection(variables or ()):
            message = f"chat_template_kwargs cannot set {min(taken)}."
            raise RequestError("invalid_value", message)
        turns, tools = list(map(self._as_turn, messages)), list(map(_as_tool, functions))
        if tools and not self._knows_tools:
            described = "\n".join(json.dumps(t["function"], ensure_ascii=False) for t in tools)
            turns[-1]["content"] += f"\n\nAnswer by calling a function, in JSON:\n{described}"
        try:
            options = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(turns, **options, **variables or {}))
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The model's chat template refused the messages: {error}"
            raise RequestError("invalid_prompt", message) from error

    def _as_turn(self, message: Message) -> Json:
        role = "system" if message.role == "developer" else message.role
        turn: Json = {"role": role, "content": message.text}
        calls = list(map(_as_call, message.tool_calls))
        if not self._knows_tools:
            turn["content"] += "\n".join(
                json.dumps(c["function"], ensure_ascii=False) for c in calls
            )
            calls = []
        optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
        return turn | {name: value for name, value in optional.items() if value}


def _format_asked_for(prompt: str) -> ToolCallFormat | None:
    if HERMES.opening in prompt and "<function=" not in prompt:  # that is XML in the same tags
        return HERMES
    return LLAMA_3 if "<|start_header_id|>" in prompt else None


def _as_tool(function: Function) -> Json:
    described = {"name": function.name, "description": function.description or ""}
    return {
        "type": "function",
        "function": described | {"parameters": function.parameters or NO_PARAMETERS},
    }


def _as_call(call: ToolCall) -> Json:
    """Templates want the arguments as an object."""
    turn = call.model_dump()
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(call.function.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()  # half a surrogate pair stays escaped
        turn["function"]["arguments"] = arguments
    return turn
