"""Builds the grammar of an answer, in llguidance's Lark syntax, and checks the finished answer."""

import json
import re
from collections.abc import Sequence

from llguidance import regex_to_lark

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.constraint import unenforceable
from gpu_worker.text.gbnf import gbnf_to_lark, is_gbnf
from gpu_worker.text.schemas import OutputSchema, SchemaCache, regex_rule
from gpu_worker.text.tokenizer import Tokenizer
from gpu_worker.text.tool_calls import HARMONY, ParsedToolCall, ToolCallFormat, fill_in
from jobs.model.bodies.output_format import ANY_OBJECT, OutputFormat
from jobs.model.bodies.tools import ToolUse


class StructuredOutput:
    """The format of an answer's text. `grammar` is None if the answer may be any text."""

    def __init__(self, wanted: OutputFormat | None, schemas: SchemaCache) -> None:
        self.grammar: str | None = None
        self.options: Sequence[str] = ()
        self._schema: OutputSchema | None = None
        match wanted:
            case OutputFormat("json", schema, field):
                self._schema = schemas.get(schema, field)
                self.grammar = f"start: {self._schema.rule}"
            case OutputFormat("regex", pattern, field):
                self.grammar = f"start: {regex_rule(pattern, field)}"
            case OutputFormat("choice", options, _):
                self.options = options
                self.grammar = f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, options))}"
            case OutputFormat("grammar", text, field):
                self.grammar = _as_lark(text, field)

    def grammar_for(self, callee: str | None) -> str | None:
        """Return the grammar of an answer whose header has named this function, or none."""
        return self.grammar

    def check(self, text: str, calls: list[ParsedToolCall]) -> None:
        """Raise RequestError if an answer that has ended with `stop` lacks its format.

        A grammar only approximates some schemas, and a stop string can cut any answer short.
        """
        if self._schema:
            self._schema.check(text)
        elif self.options and text not in self.options:
            message = f"A stop string cut the answer short at {text!r:.100}, which is not a choice."
            raise RequestError("schema_mismatch", message)


class StructuredCalls(StructuredOutput):
    """The format of an answer that may or must be tool calls.

    If a call is optional, only the functions that are `strict` are held to their schemas, unless
    the other kind of answer has a schema too.
    """

    def __init__(
        self,
        wanted: OutputFormat | None,
        schemas: SchemaCache,
        tools: ToolUse,
        call_format: ToolCallFormat,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(None if tools.is_required else wanted, schemas)
        self._tools, self._format, self._tokenizer = tools, call_format, tokenizer
        self._text_grammar = self.grammar
        self._parameters = {
            function.name: schemas.get(function.parameters or {}, field, is_arguments=True)
            for function, field in tools.allowed
            if tools.is_required or self._schema or function.strict is True
        }
        if self._parameters:
            any_object = schemas.get(ANY_OBJECT, "tools")
            rules = self._start_rules() | self._call_rules(any_object)
            self.grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def grammar_for(self, callee: str | None) -> str | None:
        if self._format is not HARMONY or self._tools.is_required:
            return self.grammar
        # The header has already chosen between text and a call, so only the body is left.
        if callee is None:
            return self._text_grammar
        return f"start: {schema.rule}" if (schema := self._parameters.get(callee)) else None

    def check(self, text: str, calls: list[ParsedToolCall]) -> None:
        for call in calls:
            if schema := self._parameters.get(call.name):
                schema.check(call.arguments)
        if self._tools.is_required and (text.strip() or not calls):
            message = f"The answer had to be a tool call, and ended as {text[-100:]!r}."
            raise RequestError("schema_mismatch", message)
        if not calls:
            super().check(text, calls)

    def _start_rules(self) -> dict[str, str]:
        if self._tools.is_required:
            return {"start": "calls"}
        if self._schema:
            return {"start": f"calls | {self._schema.rule}"}
        if self._tokenizer.added_token(self._format.opening) is not None:
            # No regex matches an added token, so the opening tag ends the text.
            repeat = "*" if self._tools.may_repeat else "?"
            return {"start": f"TEXT? (calls TEXT?){repeat}", "TEXT": "/(?s:.+)/"}
        # Otherwise, only an answer that begins with a call is held to it.
        heads = (self._format.head(function.name) for function, _ in self._tools.allowed)
        any_head = regex_to_lark("|".join(map(_escape_regex, heads)), "")
        return {"start": "calls | TEXT?", "TEXT": f"/(?s:.+)/ & ~/({any_head})(?s:.*)/"}

    def _call_rules(self, any_object: OutputSchema) -> dict[str, str]:
        """Each function's parameters are a JSON schema of their own, so that `$ref`s resolve."""
        form = self._format
        before, _, after = form.call.partition("$arguments")
        each = (
            f"{self._text_rule(before, name)} {self._parameters.get(name, any_object).rule}"
            for name in dict.fromkeys(function.name for function, _ in self._tools.allowed)
        )
        more = ""
        if self._tools.may_repeat and form.separator is not None:
            more = f"({self._text_rule(form.separator)} call)*"
        first, last = map(self._text_rule, form.around)
        return {
            "calls": f"{first} call {more} {last}",
            "call": f"function {self._text_rule(after)}",
            "function": " | ".join(each),
        }

    def _text_rule(self, pattern: str, name: str = "") -> str:
        """Return the rule for a piece of the call format, in which a tag may be a single token."""
        tokens = {tag: self._tokenizer.added_token(tag) for tag in self._format.tags}
        tags = "|".join(re.escape(tag) for tag, token in tokens.items() if token is not None)
        pieces = filter(None, re.split(f"({tags})", pattern) if tags else [pattern])
        return " ".join(
            _literal(fill_in(piece, name)) if tokens.get(piece) is None else f"<[{tokens[piece]}]>"
            for piece in pieces
        )


def _as_lark(text: str, field: str) -> str:
    try:
        return gbnf_to_lark(text) if is_gbnf(text) else text
    except ValueError as error:
        raise unenforceable(f"{field}: {error}") from None


def _escape_regex(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
