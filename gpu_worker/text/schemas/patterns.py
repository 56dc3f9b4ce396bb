"""Translates regexes for llguidance."""

from llguidance import regex_to_lark


def regex_rule(pattern: str, field: str) -> str:
    """Return the Lark expression for a text that matches the whole pattern."""
    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'
