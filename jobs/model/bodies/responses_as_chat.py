"""Rewrites a request to the Responses API as a chat completion, which every server has.

Whatever chat cannot express is refused. Dropping it would give an answer to another question.
"""

from typing import Any

from jobs.model.errors import Refusal
from jobs.model.job import Json

# These fields have no effect on the answer.
IGNORED = ("store", "stream_options", "truncation", "include")
# These fields refer to data or to features that only OpenAI's own servers have.
UNSUPPORTED = (
    *("conversation", "prompt", "context_management"),
    *("max_tool_calls", "logprobs", "top_logprobs"),
)
TRANSLATED = (
    *("input", "previous_response_id", "previous_items", "instructions"),
    *("max_output_tokens", "text", "reasoning", "tools"),
)
TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


def chat_request(request: Json) -> Json:
    """Return the chat request, with any unknown fields unchanged, or raise Refusal."""
    for name in UNSUPPORTED:
        if request.get(name):
            raise _unsupported(name, name)
    if "message.output_text.logprobs" in _typed(request, "include", list):
        raise _unsupported("include", "Including logprobs")
    text = _typed(request, "text", dict)
    translated = {
        "messages": _messages(request),
        "max_tokens": request.get("max_output_tokens"),
        "response_format": _response_format(text.get("format")),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": _typed(request, "reasoning", dict).get("effort"),
        "tools": list(map(_tool, _typed(request, "tools", list))) or None,
        "tool_choice": _tool_choice(request.get("tool_choice")),
    }
    chat = _without(request, *IGNORED, *UNSUPPORTED, *TRANSLATED) | _without(translated)
    if chat.get("n", 1) != 1:
        raise _unsupported("n", "More than one choice")
    if "tools" not in chat and chat.get("tool_choice", "none") in ("none", "auto"):
        return _without(chat, "tool_choice", "parallel_tool_calls")
    return chat


def _messages(request: Json) -> list[Json]:
    if (given := request.get("input")) is None:
        raise Refusal("input is required.", code="missing_required_parameter", param="input")
    is_text = isinstance(given, str)
    items = [{"role": "user", "content": given}] if is_text else _typed(request, "input", list)
    instructions = _typed(request, "instructions", str)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in _typed(request, "previous_items", list) + items:
        match item:
            case {"type": "function_call", "call_id": id_, "name": name, "arguments": arguments}:
                # Chat keeps an assistant's text and all its calls in one message.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {"name": name, "arguments": arguments}
                call = {"id": id_, "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id_, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id_, "content": _content(output)})
            case {"type": "reasoning"}:
                pass  # Clients send earlier output back whole, and chat has no field for this.
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                # Many chat templates know only the older name for a developer's message.
                role = "system" if role == "developer" else role
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise _unsupported("input", f"The input item {item!a:.80}")
    return messages


def _content(given: Any) -> Any:
    return list(map(_part, given)) if isinstance(given, list) else given


def _part(given: Any) -> Any:
    match given:
        case {"type": "input_text" | "output_text", "text": text} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            image = _without({"url": url, "detail": given.get("detail")})
            return {"type": "image_url", "image_url": image}
        case {"type": "input_file", "file_data": str()}:
            return {"type": "file", "file": _without(given, "type")}
        case {"type": "input_image" | "input_file" as kind}:
            raise _unsupported("input", f"An {kind} that refers to a stored file")
    return given


def _response_format(given: Any) -> Any:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_schema"}:
            schema = {"name": "answer"} | _without(given, "type")
            return {"type": "json_schema", "json_schema": schema}
    return given


def _tool(given: Any) -> Json:
    match given:
        case {"type": "function", "name": str()}:
            return {"type": "function", "function": _without(given, "type")}
    raise _unsupported("tools", f"The tool {given!a:.80}")


def _tool_choice(given: Any) -> Any:
    match given:
        case None | str():
            return given
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_tool, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    raise _unsupported("tool_choice", f"The tool_choice {given!a:.80}")


def _typed(request: Json, name: str, kind: type) -> Any:
    """Return a field, or an empty value if it is left out. Refuse a value of another type."""
    if isinstance(value := request.get(name, kind()), kind):
        return value
    raise Refusal(f"{name} should be {TYPE_NAMES[kind]}.", code="invalid_value", param=name)


def _without(fields: Json, *names: str) -> Json:
    """Return the fields that are neither named nor null."""
    return {key: value for key, value in fields.items() if key not in names and value is not None}


def _unsupported(param: str, what: str) -> Refusal:
    message = f"{what} is not supported, because this model's server gets a chat completion."
    return Refusal(message, code="unsupported_parameter", param=param)
