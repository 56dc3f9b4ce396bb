"""Asks llguidance about one small part of a grammar, without a model's tokenizer."""

import json
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from gpu_worker.engine.grammars.constraint import parser_limits
from jobs.model.job import Json

# JSON must be on one line, spaced as `json.dumps` writes it. If any whitespace were allowed, small
# models would often generate whitespace without end.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Json) -> str:
    schema = schema | {"x-guidance": JSON_LAYOUT}
    return f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"


@lru_cache(256)
def probe(rule: str, prefix: bytes = b"") -> str:
    """Return llguidance's error, or "" if the rule compiles and can go on after the prefix."""
    limits = parser_limits()
    matcher = LLMatcher(
        LLTokenizer("byte", slices=[]), f"start: {rule}", log_level=0, limits=limits
    )
    matcher.consume_tokens(list(prefix))
    matcher.compute_bitmask()
    return matcher.get_error()


def means_no_match(error: str) -> bool:
    return "Unsatisfiable" in error or "NoExtension" in error
