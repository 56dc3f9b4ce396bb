"""The formats in which models write tool calls, and a parser for those formats."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

SEPARATORS = re.compile(r"[\s;]*")


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # The arguments are a JSON object, encoded as a string.


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes a tool call: a JSON object, optionally between two tags.

    In a format without tags, calls are recognised only at the start of the answer.
    """

    arguments_key: str
    opening: str = ""
    closing: str = ""


# Qwen and SmolLM3 use the Hermes format too.
HERMES = ToolCallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA_3 = ToolCallFormat("parameters")
# The plain format is used for a model whose chat template has no known tool call format.
PLAIN = ToolCallFormat("arguments")


@dataclass(frozen=True)
class ToolCallParser:
    format: ToolCallFormat
    names: Collection[str]

    def content_length(self, text: str) -> int:
        """Return the length of the leading text that cannot turn out to be part of a tool call."""
        if not (opening := self.format.opening):
            return 0 if text.lstrip()[:1] in ("", "{") else len(text)
        return (
            text.index(opening) if opening in text else length_before_partial_match(opening, text)
        )

    def split(self, text: str) -> tuple[str, list[ParsedToolCall]]:
        """Return the content and the tool calls. From the first invalid call on, all is content."""
        start = end = self.content_length(text)
        calls = []
        while found := self._parse_call_at(text, end):
            call, end = found
            calls.append(call)
        return text[:start] + (text[end:] if text[end:].strip() or not calls else ""), calls

    def _parse_call_at(self, text: str, at: int) -> tuple[ParsedToolCall, int] | None:
        if not text.startswith(self.format.opening, at := _skip_separators(text, at)):
            return None
        try:
            found, at = json.JSONDecoder().raw_decode(
                text, _skip_separators(text, at + len(self.format.opening))
            )
            given = found.get("arguments", found.get("parameters", {}))
            given = json.loads(given) if isinstance(given, str) else given
            arguments = json.dumps(given, ensure_ascii=False, allow_nan=False)
            arguments.encode()  # Encoding raises ValueError if there is a lone surrogate.
        except (ValueError, AttributeError, RecursionError):
            return None
        if found.get("name") not in list(self.names) or not isinstance(given, dict):
            return None
        if text.startswith(self.format.closing, after := _skip_separators(text, at)):
            at = after + len(self.format.closing)
        return ParsedToolCall(found["name"], arguments), at


def length_before_partial_match(phrase: str, text: str) -> int:
    """Return the text's length, minus its longest suffix that is a proper prefix of `phrase`."""
    at = max(0, len(text) - len(phrase) + 1)
    while (at := text.find(phrase[0], at)) >= 0 and not phrase.startswith(text[at:]):
        at += 1
    return len(text) if at < 0 else at


def _skip_separators(text: str, at: int) -> int:
    return match.end() if (match := SEPARATORS.match(text, at)) else at
