"""The formats in which models write tool calls, and a parser for those formats."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from string import Template
from typing import Any, NamedTuple

from gpu_worker.text import gemma_arguments
from jobs.model.job import Json

SEPARATORS = re.compile(r"[\s;]*")
# A model that has no tags for its calls may put them in a Markdown code block.
FENCES = re.compile(r"(?:[\s;]|```\w*)*")
POSSIBLE_BARE_CALL = re.compile(r"\s*+(``?\Z|(```\w*\s*)?(\{|\Z))")
MISTRAL_NAME = re.compile(r"([^\[\n]{1,128})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
XML_FUNCTION = re.compile(r"<function=([^>\n]{1,128})>")
# A value ends only where the next tag follows, so that the value itself may hold these tags.
XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S
)
XML_END = re.compile(r"\s*</function>")
GEMMA_NAME = re.compile(r"call:([^{\n]{1,128})(?=\{)")
HARMONY_NAME = re.compile(r"commentary to=functions\.(.+?) <\|constrain\|>json<\|message\|>\s*")
# A malformed call keeps only its recipient, since the template refuses content with these tags.
HARMONY_HEADER = re.compile(r"\A<\|channel\|>(?:\w+ (to=\S+ ))?.*?(?:<\|message\|>|\Z)", re.S)
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # The arguments are a JSON object, encoded as a string.


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes tool calls. Without tags, calls are found only at the answer's start."""

    # This is one call, with `$arguments`, and `$name` or its JSON string `$quoted_name`.
    call: str
    # A tokenizer may have one token for each of these tags. The first tag starts a call.
    tags: tuple[str, ...] = ()
    closing: str = ""
    # This stands between two calls. None means that the model makes one call at a time.
    separator: str | None = None
    # All the calls together stand between these two texts.
    around: tuple[str, str] = ("", "")

    @property
    def opening(self) -> str:
        return self.tags[0] if self.tags else ""

    def head(self, name: str) -> str:
        """Return the text of a first call before its arguments."""
        return fill_in(self.around[0] + self.call.partition("$arguments")[0], name)

    def write(self, calls: Iterable[ParsedToolCall]) -> str:
        each = (fill_in(self.call, call.name, call.arguments) for call in calls)
        separator = "\n" if self.separator is None else self.separator
        return separator.join(each).join(self.around)


def fill_in(pattern: str, name: str, arguments: str = "") -> str:
    quoted_name = json.dumps(name, ensure_ascii=False)
    return Template(pattern).substitute(name=name, quoted_name=quoted_name, arguments=arguments)


# The plain format is for a model whose chat template has no known format.
PLAIN = ToolCallFormat('{"name": $quoted_name, "arguments": $arguments}')
LLAMA_3 = ToolCallFormat('{"name": $quoted_name, "parameters": $arguments}')
# Qwen and SmolLM3 use the Hermes format too. Qwen3-Coder writes XML between the same tags.
HERMES = ToolCallFormat(
    f"<tool_call>\n{PLAIN.call}\n</tool_call>",
    tags=("<tool_call>", "</tool_call>"),
    closing="</tool_call>",
    separator="\n",
)
MISTRAL_LIST = ToolCallFormat(
    PLAIN.call, tags=("[TOOL_CALLS]",), separator=", ", around=("[TOOL_CALLS][", "]")
)
MISTRAL = ToolCallFormat(
    "[TOOL_CALLS]$name[ARGS]$arguments", tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), separator=""
)
GEMMA_4 = ToolCallFormat(
    "<|tool_call>call:$name$arguments<tool_call|>",
    tags=("<|tool_call>", "<tool_call|>", gemma_arguments.QUOTE),
    closing="<tool_call|>",
    separator="",
)
# gpt-oss has other ways to write this header. harmony.py reads them, and passes on this one.
HARMONY = ToolCallFormat(
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
    tags=("<|channel|>", "<|constrain|>", "<|message|>"),
)


def detect_format(prompt: str) -> ToolCallFormat | None:
    """Return the format of a prompt that has tools and a call, or None if it is not known."""
    if GEMMA_4.opening in prompt:
        return GEMMA_4
    if HARMONY.opening in prompt and "to=functions." in prompt:
        return HARMONY
    if HERMES.opening in prompt:
        # GLM has the same tags, with another syntax between them.
        return None if "<arg_key>" in prompt else HERMES
    if MISTRAL.opening in prompt:
        return MISTRAL if "[ARGS]" in prompt else MISTRAL_LIST
    return LLAMA_3 if "<|start_header_id|>" in prompt else None


@dataclass(frozen=True)
class ToolCallParser:
    format: ToolCallFormat
    # This maps the name of each function that may be called to the schema of its parameters.
    functions: Mapping[str, Json]

    def content_length(self, text: str) -> int:
        """Return the length of the leading text that cannot turn out to be part of a tool call."""
        if not (opening := self.format.opening):
            return 0 if POSSIBLE_BARE_CALL.match(text) else len(text)
        return (
            text.index(opening) if opening in text else length_before_partial_match(opening, text)
        )

    def split(self, text: str) -> tuple[str, list[ParsedToolCall]]:
        """Return the content and the tool calls. A malformed or unknown call is content."""
        opening, at = self.format.opening, self.content_length(text)
        pieces, calls = [text[:at]], list[ParsedToolCall]()
        while at < len(text):
            if found := self._read_at(text, at):
                calls, at = calls + found[0], found[1]
                continue
            end = text.find(opening, at + 1) if opening else -1
            piece = text[at : None if end < 0 else end]
            at += len(piece)
            if piece.strip() or not calls:
                pieces.append(HARMONY_HEADER.sub(r"\1", piece) if self.format is HARMONY else piece)
        return "".join(pieces), calls

    def _read_at(self, text: str, at: int) -> tuple[list[ParsedToolCall], int] | None:
        """Return the calls that start here, and where they end."""
        opening, closing = self.format.opening, self.format.closing
        if not text.startswith(opening, at := self._skip_separators(text, at)):
            return None
        try:
            found, at = self._read_syntax(text, self._skip_separators(text, at + len(opening)))
            calls = list(map(self._as_call, found))
        except (ValueError, RecursionError):
            return None
        if text.startswith(closing, after := self._skip_separators(text, at)):
            at = after + len(closing)
        return (calls, at) if calls else None

    def _skip_separators(self, text: str, at: int) -> int:
        separators = SEPARATORS if self.format.opening else FENCES
        return match.end() if (match := separators.match(text, at)) else at

    def _read_syntax(self, text: str, at: int) -> tuple[list[Any], int]:
        """Read calls in any syntax, since models stray from their own. Raise ValueError if none."""
        if self.format is GEMMA_4 and (function := GEMMA_NAME.match(text, at)):
            arguments, at = gemma_arguments.read_value(text, function.end())
            return [{"name": function[1].strip(), "arguments": arguments}], at
        if self.format is HARMONY and (function := HARMONY_NAME.match(text, at)):
            arguments, at = json.JSONDecoder().raw_decode(text, function.end())
            return [{"name": function[1], "arguments": arguments}], at
        if function := XML_FUNCTION.match(text, at):
            arguments, at = _read_xml(text, function.end(), self.functions.get(function[1], {}))
            return [{"name": function[1], "arguments": arguments}], at
        if text[at : at + 1] != "{" and (function := MISTRAL_NAME.match(text, at)):
            arguments, at = json.JSONDecoder().raw_decode(text, function.end())
            return [{"name": function[1].strip(), "arguments": arguments}], at
        found, at = json.JSONDecoder().raw_decode(text, at)
        return found if isinstance(found, list) else [found], at

    def _as_call(self, found: Any) -> ParsedToolCall:
        match found:
            case {"name": str(name), **rest} if name in self.functions:
                # Without this check, arguments under any other key would become a call with none.
                if rest.keys() & {"arguments", "parameters"} or rest.keys() <= {"id", "type"}:
                    given = rest.get("arguments", rest.get("parameters", {}))
                    given = json.loads(given) if isinstance(given, str) else given
                    if isinstance(given, dict):
                        arguments = json.dumps(given, ensure_ascii=False, allow_nan=False)
                        arguments.encode()  # This raises ValueError for a lone surrogate.
                        return ParsedToolCall(name, arguments)
        raise ValueError("This is not a call of a known function")


def _read_xml(text: str, at: int, schema: Json) -> tuple[Json, int]:
    """Read Qwen3-Coder's parameters. Values are bare text, so the schema gives their types."""
    properties, arguments = schema.get("properties"), {}
    while parameter := XML_PARAMETER.match(text, at):
        name, value, at = parameter[1], parameter[2], parameter.end()
        types = _types_of(properties.get(name) if isinstance(properties, dict) else None, schema)
        arguments[name] = _typed_value(value, types)
    if not (end := XML_END.match(text, at)):
        raise ValueError("The function's tag is not closed")
    return arguments, end.end()


def _typed_value(text: str, types: set[str]) -> Any:
    """Return the text as a JSON value, unless the schema wants a string rather than that value."""
    with contextlib.suppress(ValueError):
        value = PYTHON_CONSTANTS[text] if text in PYTHON_CONSTANTS else json.loads(text)
        if "string" not in types or (_type_name(value) in types and not isinstance(value, str)):
            return value
    return text


def _types_of(schema: Any, root: Json) -> set[str]:
    """Return the JSON types that a schema names, directly or through unions and references."""
    types, unread, seen = set[str](), [schema], set[int]()
    while unread:
        if not isinstance(schema := unread.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(str(name).replace("integer", "number") for name in _listed(schema, "type"))
        types.update(map(_type_name, _listed(schema, "enum") + _listed(schema, "const")))
        unread += _listed(schema, "anyOf") + _listed(schema, "oneOf") + _listed(schema, "allOf")
        with contextlib.suppress(KeyError, TypeError, ValueError):
            _, group, name = str(schema["$ref"]).split("/")
            unread.append(root[group][name])
    return types


def _listed(schema: Json, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def _type_name(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def length_before_partial_match(phrase: str, text: str) -> int:
    """Return the text's length, minus its longest suffix that is a proper prefix of `phrase`."""
    at = max(0, len(text) - len(phrase) + 1)
    while (at := text.find(phrase[0], at)) >= 0 and not phrase.startswith(text[at:]):
        at += 1
    return len(text) if at < 0 else at
