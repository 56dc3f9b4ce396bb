"""One format for the logs of a command and of the engines that it starts."""

import json
import logging
import os
from datetime import UTC, datetime

FIELDS = ("job_id", "batch_id", "worker_id")  # that a record may carry as `extra`


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),  # with any traceback
        }
        return json.dumps(
            entry | {name: v for name in FIELDS if (v := getattr(record, name, None))}
        )


def log_to_stderr(*packages: str) -> None:
    """Its settings are in the environment, which is how they reach an engine."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(
        JsonFormatter() if os.environ.get("HEADRACE_LOG_FORMAT") == "json" else text
    )
    logging.basicConfig(handlers=[handler], force=True)
    level = logging.getLevelNamesMapping().get(os.environ.get("HEADRACE_LOG_LEVEL", "").upper())
    for package in packages:
        logging.getLogger(package).setLevel(level or logging.INFO)
