"""Builds the grammars for structured output, in llguidance's Lark syntax, for the engine."""

import json

from llguidance import regex_to_lark

from gpu_worker.text.chat_template import NO_PARAMETERS
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import ToolCallFormat
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.chat import ChatBody, Function
from jobs.model.job import Json

# JSON must be on one line, spaced as `json.dumps` writes it. If any whitespace were allowed, small
# models would often generate whitespace without end.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def format_grammar(body: GenerationBody) -> str | None:
    if body.regex is not None:
        return f"start: /{regex_to_lark(body.regex, '')}/" if body.regex else 'start: ""'
    if body.choice:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, body.choice))}"
    return None if body.json_schema is None else f"start: {_json_rule(body.json_schema)}"


def tools_grammar(body: ChatBody, call_format: ToolCallFormat, tokenizer: Tokenizer) -> str | None:
    """Return the grammar for tool calls, or None if the output is unconstrained.

    With `tool_choice="auto"`, there is a grammar only if the body also gives a JSON schema for an
    answer that calls no tool.
    """
    is_optional = body.tool_choice == "auto"
    if is_optional and body.json_schema is None:
        return None
    call = "function"
    if call_format.opening:
        opening, closing = (
            _tag_rule(tag, tokenizer) for tag in (call_format.opening, call_format.closing)
        )
        call = rf'{opening} "\n" function "\n" {closing}'
    may_repeat = (
        call_format.opening and body.parallel_tool_calls and isinstance(body.tool_choice, str)
    )
    rules = {
        "start": "calls | answer" if is_optional else "calls",
        "calls": r'call ("\n" call)*' if may_repeat else "call",
        "call": call,
        "function": " | ".join(
            _function_rule(function, call_format) for function in body.functions
        ),
        "answer": _json_rule(body.json_schema or {}) if is_optional else None,
    }
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items() if rule)


def _function_rule(function: Function, call_format: ToolCallFormat) -> str:
    """Return the grammar rule for one call of this function.

    The parameters are compiled as a separate JSON schema, so that their `$ref`s resolve.
    """
    start = json.dumps({"name": function.name, call_format.arguments_key: 0}, ensure_ascii=False)
    parameters = (function.parameters or NO_PARAMETERS) | {"type": "object"}
    return f'{_literal(start.removesuffix("0}"))} {_json_rule(parameters)} "}}"'


def _tag_rule(text: str, tokenizer: Tokenizer) -> str:
    token = tokenizer.added_token(text)
    return _literal(text) if token is None else f"<[{token}]>"


def _json_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT}, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
