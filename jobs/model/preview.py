"""Takes a glimpse of the prompt from a stored request, which may be invalid in any way."""

from typing import Any

from jobs.model.job import Json

MAX_LENGTH = 120
# The first of these fields that has any text gives the preview.
TEXT_FIELDS = ("messages", "prompt", "query", "input", "content", "text")


def preview_of(body: Json) -> str:
    text = " ".join(_text_in(body)[: 4 * MAX_LENGTH].split())
    text = text if len(text) <= MAX_LENGTH else f"{text[: MAX_LENGTH - 1]}…"
    return text.encode(errors="replace").decode()


def _text_in(value: Any, depth: int = 6) -> str:
    if isinstance(value, str):
        return value
    parts: list[Any] = []
    if isinstance(value, dict):
        parts = [value.get(name) for name in TEXT_FIELDS]
    elif isinstance(value, list):
        # A conversation's last question tells jobs apart better than its system prompt does.
        asked = [item for item in value if isinstance(item, dict) and item.get("role") == "user"]
        parts = asked[::-1] or value
    return next(filter(None, (_text_in(part, depth - 1) for part in parts)), "") if depth else ""
