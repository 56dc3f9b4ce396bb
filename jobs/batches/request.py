"""What `POST /v1/batches`, a retry and a change take."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from jobs.bodies import EndpointName
from jobs.files.request import ExpiresAfter
from jobs.job import PriorityName
from jobs.schema import Metadata, Schema
from jobs.submission import YEAR

NO_DEADLINE = "none"
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def window_seconds(window: str) -> int | None:
    if window == NO_DEADLINE:
        return None
    match = re.fullmatch(r"([0-9]{1,8})([smhd])", window)
    if not match or not 0 < (seconds := int(match[1]) * UNITS[match[2]]) <= YEAR:
        raise ValueError(f"Input should be like 30m, 24h or 7d, up to 365d, or be {NO_DEADLINE}")
    return seconds


def _readable(window: str) -> str:
    window_seconds(window)
    return window


CompletionWindow = Annotated[str, AfterValidator(_readable)]


class BatchRequest(Schema):
    input_file_id: str
    endpoint: EndpointName
    completion_window: CompletionWindow = "24h"
    priority: PriorityName = "low"
    cache: bool = Field(False, description="Reuse the results of identical requests.")
    model: str | None = None
    webhook_url: str | None = None
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class RetryRequest(Schema):
    """What is left out is as in the first batch."""

    completion_window: CompletionWindow | None = None
    priority: PriorityName | None = None
    cache: bool | None = None
    model: str | None = None
    webhook_url: str | None = None
    metadata: Metadata | None = None


class BatchChanges(Schema):
    """What is left out stays as it is."""

    completion_window: CompletionWindow | None = Field(None, description="From its creation.")
    priority: PriorityName | None = None
    paused: bool | None = None
