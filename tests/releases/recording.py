"""Reads and writes a recording: one release's saved interface and data, for the upgrade tests."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

# In a recording's files, this placeholder stands for the webhook receiver's host and port.
RECEIVER = "receiver.invalid"
# A restored recording's timestamps are shifted to make it this old. Its leases have then run out,
# but the deadlines of its unfinished work have not passed.
AGE_SECONDS = 3600
# This matches the whole seconds of a Unix time, but no digits in an id, a seed or a fraction.
TIMESTAMP = re.compile(r"(?<![\w.])[1-3]\d{9}(?!\w)")
MAX_LINE_LENGTH = 200


@dataclass(frozen=True)
class Recording:
    folder: Path

    @classmethod
    def find_all(cls):
        """Return every recorded release, the oldest first."""
        found = (cls(file.parent) for file in Path(__file__).parent.glob("*/release.json"))
        return sorted(found, key=lambda recording: recording.read("release.json")["committed_at"])

    def read(self, name):
        return json.loads(self.read_text(name))

    def read_text(self, name):
        return (self.folder / name).read_text()

    def write(self, name, value):
        self.write_text(name, _format_json(value) + "\n")

    def write_text(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)


class Relocation:
    """Rewrites a recording's timestamps and webhook address for a replay now, and back again."""

    def __init__(self, recorded_at, receiver_address=RECEIVER):
        self._seconds = int(time.time() - AGE_SECONDS - recorded_at)
        self._address = receiver_address

    def apply(self, text):
        return _shift_timestamps(text, self._seconds).replace(RECEIVER, self._address)

    def revert(self, value):
        text = json.dumps(value).replace(self._address, RECEIVER)
        return json.loads(_shift_timestamps(text, -self._seconds))


def _shift_timestamps(text, seconds):
    return TIMESTAMP.sub(lambda match: str(int(match[0]) + seconds), text)


def _format_json(value, indent=""):
    """Write JSON with each short value, and each list of plain values, on a single line."""
    text, inner = json.dumps(value), indent + " "
    if len(text) <= MAX_LINE_LENGTH:
        return text
    if isinstance(value, dict):
        lines = (f"{inner}{json.dumps(k)}: {_format_json(v, inner)}" for k, v in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and isinstance(value[0], dict):
        lines = (inner + _format_json(item, inner) for item in value)
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return text
