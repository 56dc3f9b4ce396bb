"""How models write calls of tools, and how those are read out of an answer."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

SEPARATORS = re.compile(r"[\s;]*")


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is a JSON object. Without tags, calls can only start the answer."""

    arguments_key: str
    opening: str = ""
    closing: str = ""


HERMES = ToolCallFormat("arguments", "<tool_call>", "</tool_call>")  # Qwen's and SmolLM3's too
LLAMA_3 = ToolCallFormat("parameters")
PLAIN = ToolCallFormat("arguments")  # for a model that has none of its own


@dataclass(frozen=True)
class ToolCallParser:
    format: ToolCallFormat
    names: Collection[str]

    def sure_content(self, text: str) -> int:
        """How much of an unfinished answer can be no part of a call."""
        if not (opening := self.format.opening):
            return 0 if text.lstrip()[:1] in ("", "{") else len(text)
        return text.index(opening) if opening in text else before_start_of(opening, text)

    def split(self, text: str) -> tuple[str, list[ParsedToolCall]]:
        """What is no well-formed call of a known function stays in the content."""
        start = end = self.sure_content(text)
        calls = []
        while found := self._call_at(text, end):
            call, end = found
            calls.append(call)
        return text[:start] + (text[end:] if text[end:].strip() or not calls else ""), calls

    def _call_at(self, text: str, at: int) -> tuple[ParsedToolCall, int] | None:
        if not text.startswith(self.format.opening, at := _skip(text, at)):
            return None
        try:
            found, at = json.JSONDecoder().raw_decode(
                text, _skip(text, at + len(self.format.opening))
            )
            given = found.get("arguments", found.get("parameters", {}))
            given = json.loads(given) if isinstance(given, str) else given
            arguments = json.dumps(given, ensure_ascii=False, allow_nan=False)
            arguments.encode()  # half a surrogate pair is not text
        except (ValueError, AttributeError, RecursionError):
            return None
        if found.get("name") not in list(self.names) or not isinstance(given, dict):
            return None
        if text.startswith(self.format.closing, after := _skip(text, at)):
            at = after + len(self.format.closing)
        return ParsedToolCall(found["name"], arguments), at


def before_start_of(phrase: str, text: str) -> int:
    """The length of the text, less any end of it that could grow into the phrase."""
    at = max(0, len(text) - len(phrase) + 1)
    while (at := text.find(phrase[0], at)) >= 0 and not phrase.startswith(text[at:]):
        at += 1
    return len(text) if at < 0 else at


def _skip(text: str, at: int) -> int:
    return match.end() if (match := SEPARATORS.match(text, at)) else at
