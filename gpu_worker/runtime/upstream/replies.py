"""Checks that a server's reply is a whole answer, and joins a streamed one into the same shape."""

import io
from typing import Any

from gpu_worker.runtime.upstream.errors import ServerFault
from jobs.model.job import Json

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
RERANK, CLASSIFY = "/v1/rerank", "/v1/classify"
# vLLM and SGLang give these reasons, with a status of 200, for an answer that they cut off.
BROKEN_OFF = ("abort", "error")
MAX_TOOL_CALLS = 1024
# A stream sends the text of these fields in pieces. For any other field, the latest value holds.
TEXT_FIELDS = frozenset(
    ("content", "text", "refusal", "reasoning", "reasoning_content", "arguments", "transcript")
)


def check_reply(endpoint: str, reply: Json) -> None:
    """Raise ServerFault unless the reply is a whole answer of this endpoint."""
    name, field, kinds = {
        CHAT: ("choices", "message", (dict,)),
        EMBEDDINGS: ("data", "embedding", (list, str)),
        RERANK: ("results", "relevance_score", (float, int)),
        CLASSIFY: ("data", "probs", (list,)),
    }.get(endpoint, ("choices", "text", (str,)))
    items = _objects(reply.get(name))
    if not items or not all(isinstance(item.get(field), kinds) for item in items):
        raise ServerFault("sent a reply with no answer in it")
    if any(item.get("finish_reason") in BROKEN_OFF for item in items):
        raise ServerFault("broke off its answer")


class StreamedReply:
    def __init__(self, endpoint: str) -> None:
        self._is_chat = endpoint == CHAT
        self._fields: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> list[Json]:
        """Add one event of the stream, and return its choices."""
        choices = _objects(chunk.pop("choices", None))
        self._fields |= {name: value for name, value in chunk.items() if value is not None}
        for choice in choices:
            if choice.get("finish_reason") in BROKEN_OFF:
                raise ServerFault("broke off its answer")
            _objects([choice.get("delta") or {}])
            _merge(self._choices.setdefault(_index_of(choice), {}), choice)
        return choices

    def whole(self, *, saw_done: bool) -> Json:
        """Return the reply as if it had not been streamed. Raise ServerFault if it is cut short."""
        choices = [_with_strings(self._choices[index]) for index in sorted(self._choices)]
        # Some servers send no `[DONE]`, but all send the usage last.
        has_ended = saw_done or "usage" in self._fields
        if not (has_ended and choices and all(choice.get("finish_reason") for choice in choices)):
            raise ServerFault("broke off its answer")
        if not self._is_chat:
            return self._fields | {"choices": [{"text": ""} | choice for choice in choices]}
        for choice in choices:
            delta = choice.pop("delta", None) or {}
            choice["message"] = {"role": "assistant", "content": None} | delta
            for call in delta.get("tool_calls") or ():
                call.pop("index", None)
        return self._fields | {"object": "chat.completion", "choices": choices}


def has_output(choice: Json) -> bool:
    """Say whether a streamed choice holds more than the role, which some servers send early."""
    fields = (value for name, value in (choice.get("delta") or {}).items() if name != "role")
    return any((*fields, choice.get("text"), choice.get("finish_reason")))


def _merge(whole: Json, piece: Json) -> None:
    """Add a piece to what came before it. The piece is not changed, now or by a later call."""
    for name, new in piece.items():
        old = whole.get(name)
        if name == "tool_calls":
            for call in _objects(new):
                _merge(_call_for(call, _nested(whole, name, list)), call)
        elif isinstance(new, dict):
            _merge(_nested(whole, name, dict), new)
        elif isinstance(new, list):
            _nested(whole, name, list).extend(new)
        elif name in TEXT_FIELDS and isinstance(new, str):
            # Adding to a string would copy it each time.
            _nested(whole, name, io.StringIO).write(new)
        elif old is None or new not in (None, ""):
            whole[name] = new


def _with_strings(merged: Any) -> Any:
    if isinstance(merged, dict):
        return {name: _with_strings(value) for name, value in merged.items()}
    if isinstance(merged, list):
        return list(map(_with_strings, merged))
    return merged.getvalue() if isinstance(merged, io.StringIO) else merged


def _nested(whole: Json, name: str, kind: type) -> Any:
    if whole.get(name) in (None, ""):
        whole[name] = kind()
    if not isinstance(whole[name], kind):
        raise _malformed()
    return whole[name]


def _call_for(piece: Json, calls: list[Json]) -> Json:
    """Return the tool call that a piece continues, or add a new one."""
    call = next((c for c in reversed(calls) if c.get("index") == piece.get("index")), None)
    # Some servers give every call the same index, so a new id also starts a new call.
    if call is None or (piece.get("id") and call.get("id") not in (None, "", piece["id"])):
        if len(calls) == MAX_TOOL_CALLS:
            raise ServerFault(f"sent more than {MAX_TOOL_CALLS:,} tool calls")
        calls.append(call := {})
    return call


def _index_of(choice: Json) -> int:
    if not isinstance(index := choice.setdefault("index", 0), int):
        raise _malformed()
    return index


def _objects(given: Any) -> list[Json]:
    items = [] if given is None else given
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise _malformed()
    return items


def _malformed() -> ServerFault:
    return ServerFault("sent a reply that is not in OpenAI's format")
