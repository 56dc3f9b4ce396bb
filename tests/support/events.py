"""Reads server-sent events."""

import json


def events_of(response):
    """Yield each server-sent event of the response as a tuple of id, name and data."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
        elif data := fields.pop("data", None):
            data = data if data == "[DONE]" else json.loads(data)
            yield int(fields.pop("id", -1)), fields.pop("event", None), data


def text_in(events):
    choices = (
        c for _, _, data in events if isinstance(data, dict) for c in data.get("choices", ())
    )
    return "".join(choice["delta"].get("content", "") for choice in choices)
