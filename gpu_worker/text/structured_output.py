"""Says what an answer must look like, as a grammar in llguidance's Lark. The engine compiles it."""

import json

from llguidance import regex_to_lark

from gpu_worker.text.chat_template import NO_PARAMETERS
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import ToolCallFormat
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.chat import ChatBody, Function
from jobs.model.job import Json

# One line, spaced as Python writes it. Free whitespace is where small models go on for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def format_grammar(body: GenerationBody) -> str | None:
    if body.regex is not None:
        return f"start: /{regex_to_lark(body.regex, '')}/" if body.regex else 'start: ""'
    if body.choice:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, body.choice))}"
    return None if body.json_schema is None else f"start: {_json(body.json_schema)}"


def tools_grammar(body: ChatBody, form: ToolCallFormat, tokenizer: Tokenizer) -> str | None:
    """With `auto`, the model is held to a grammar only if its other answer has a schema."""
    is_optional = body.tool_choice == "auto"
    if is_optional and body.json_schema is None:
        return None
    call = "function"
    if form.opening:
        opening, closing = (_tag(tag, tokenizer) for tag in (form.opening, form.closing))
        call = rf'{opening} "\n" function "\n" {closing}'
    may_repeat = form.opening and body.parallel_tool_calls and isinstance(body.tool_choice, str)
    rules = {
        "start": "calls | answer" if is_optional else "calls",
        "calls": r'call ("\n" call)*' if may_repeat else "call",
        "call": call,
        "function": " | ".join(_function(function, form) for function in body.functions),
        "answer": _json(body.json_schema or {}) if is_optional else None,
    }
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items() if rule)


def _function(function: Function, form: ToolCallFormat) -> str:
    """Its parameters are a schema of their own, so that their references resolve."""
    start = json.dumps({"name": function.name, form.arguments_key: 0}, ensure_ascii=False)
    parameters = (function.parameters or NO_PARAMETERS) | {"type": "object"}
    return f'{_literal(start.removesuffix("0}"))} {_json(parameters)} "}}"'


def _tag(text: str, tokenizer: Tokenizer) -> str:
    token = tokenizer.added_token(text)
    return _literal(text) if token is None else f"<[{token}]>"


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': LAYOUT}, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
