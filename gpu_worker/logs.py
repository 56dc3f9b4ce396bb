"""The logging configuration shared by a command and the engine processes that it starts."""

import json
import logging
import os
from datetime import UTC, datetime

# A JSON log entry includes any of these fields that the logging call passed in `extra`.
EXTRA_FIELDS = ("job_id", "batch_id", "worker_id")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # The base formatter appends the traceback, if the record has one.
            "message": super().format(record),
        }
        return json.dumps(
            entry | {name: v for name in EXTRA_FIELDS if (v := getattr(record, name, None))}
        )


def log_to_stderr(*packages: str) -> None:
    """Set up logging from environment variables, which an engine's child process inherits."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(
        JsonFormatter() if os.environ.get("HEADRACE_LOG_FORMAT") == "json" else text
    )
    logging.basicConfig(handlers=[handler], force=True)
    level = logging.getLevelNamesMapping().get(os.environ.get("HEADRACE_LOG_LEVEL", "").upper())
    for package in packages:
        logging.getLogger(package).setLevel(level or logging.INFO)
