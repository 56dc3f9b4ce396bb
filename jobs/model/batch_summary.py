"""What went wrong in a batch: its cut-off answers, and its failures by error code.

A summary is stored in its batch's row, so its size is bounded however many lines the batch has.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from jobs.model.job import Json

# An upstream server chooses its own error codes. Those beyond the first few are counted together.
MAX_CODES = 32
OTHER_CODES = "other"
MAX_CODE_LENGTH = 100
MAX_MESSAGE_LENGTH = 500


@dataclass
class Tally:
    """A number of lines, and the one that comes first in the file as an example."""

    count: int = 0
    example: Json | None = None

    def add(self, job_id: str, custom_id: str, message: str | None = None) -> None:
        """Count a line. `custom_id` is JSON text."""
        self.count += 1
        if self.example is None or job_id < self.example["job_id"]:
            self.example = {
                "job_id": job_id,
                "custom_id": read_custom_id(custom_id),
                "message": message and _encodable(message[:MAX_MESSAGE_LENGTH]),
            }


@dataclass
class BatchSummary:
    cut_off: Tally = field(default_factory=Tally)
    failures: dict[str, Tally] = field(default_factory=dict)

    @classmethod
    def read(cls, stored: Json | None) -> Self:
        if stored is None:
            return cls()
        failures = {code: Tally(**tally) for code, tally in stored["failures"].items()}
        return cls(Tally(**stored["cut_off"]), failures)

    def as_json(self) -> Json:
        return asdict(self)

    def add_failure(self, job_id: str, custom_id: str, error: Json) -> None:
        code = _encodable(str(error["code"])[:MAX_CODE_LENGTH])
        if code not in self.failures and len(self.failures) >= MAX_CODES:
            code = OTHER_CODES
        self.failures.setdefault(code, Tally()).add(job_id, custom_id, error["message"])


def read_custom_id(stored: str) -> str | int:
    given: str | int = json.loads(stored)
    return _encodable(given) if isinstance(given, str) else given


def _encodable(text: str) -> str:
    """Escape any lone surrogate, which an invalid line may hold and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()
