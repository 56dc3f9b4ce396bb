"""Reads the arguments of a Gemma 4 tool call, such as `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

This is JSON with bare keys, and with strings that stand unescaped between two `<|"|>` tokens.
JSON's own strings are read too, since a grammar makes the model write those.
"""

import json
import re
from collections.abc import Callable
from typing import Any

QUOTE = '<|"|>'
SPACE = re.compile(r"\s*")
BARE_KEY = re.compile(r'[^:,{}"]+')


def read_value(text: str, at: int) -> tuple[Any, int]:
    """Return the value that starts here, and where it ends. Raise ValueError if it is malformed."""
    at = _skip_space(text, at)
    if text.startswith(QUOTE, at):
        end = text.index(QUOTE, at + len(QUOTE))
        return text[at + len(QUOTE) : end], end + len(QUOTE)
    if text.startswith("{", at):
        members, at = _read_items(text, at + 1, "}", _read_member)
        return dict(members), at
    if text.startswith("[", at):
        return _read_items(text, at + 1, "]", read_value)
    # Older chat templates write null as Python does, and the model copies them.
    if text.startswith("None", at):
        return None, at + len("None")
    return json.JSONDecoder().raw_decode(text, at)


def _read_items(
    text: str, at: int, closing: str, read_item: Callable[[str, int], tuple[Any, int]]
) -> tuple[list[Any], int]:
    items: list[Any] = []
    while not text.startswith(closing, at := _skip_space(text, at)):
        item, at = read_item(text, _skip(",", text, at) if items else at)
        items.append(item)
    return items, at + 1


def _read_member(text: str, at: int) -> tuple[tuple[str, Any], int]:
    if text.startswith((QUOTE, '"'), at):
        key, at = read_value(text, at)
    elif bare := BARE_KEY.match(text, at):
        key, at = bare[0].rstrip(), bare.end()
    else:
        raise ValueError("A key is missing")
    value, at = read_value(text, _skip(":", text, at))
    return (key, value), at


def _skip(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at := _skip_space(text, at)):
        raise ValueError(f"A {mark!r} is missing")
    return _skip_space(text, at + 1)


def _skip_space(text: str, at: int) -> int:
    return match.end() if (match := SPACE.match(text, at)) else at
