"""The request schemas of the job, file, batch, webhook and operating routes.

The request bodies of the inference endpoints are in `bodies/`.
"""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from jobs.model.bodies import EndpointName
from jobs.model.job import Json, Priority, PriorityName
from jobs.model.schema import Metadata, Schema
from jobs.model.weights import MAX_NAME_BYTES, is_valid_name

YEAR = 365 * 86_400
NO_DEADLINE = "none"
MAX_PARTS = 10_000
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

FallbackModels = Annotated[list[str], Field(max_length=8, fail_fast=True)]
FallbackAfter = Annotated[
    float, Field(ge=0, le=YEAR, description="Seconds to wait for each model.")
]

ENDPOINTS: tuple[str, ...] = get_args(EndpointName)


def normalise_endpoint(url: Any) -> Any:
    """Return an endpoint's own name, also for Azure's spelling of it, which has no `/v1`.

    Anything else is returned as it was given, for the error that follows.
    """
    if not isinstance(url, str) or url in ENDPOINTS:
        return url
    path = f"/v1/{url.strip().strip('/').removeprefix('v1/')}"
    return path if path in ENDPOINTS else url


EndpointPath = Annotated[EndpointName, BeforeValidator(normalise_endpoint)]


class JobRequest(Schema):
    endpoint: EndpointPath = "/v1/chat/completions"
    body: Json = Field(description="The request body, exactly as the endpoint takes it.")
    priority: PriorityName = Field(
        "normal", description="The default is capped at the highest priority that the key may use."
    )
    expires_in: float | None = Field(
        None, gt=0, le=YEAR, description="Seconds that the job may wait to start."
    )
    fallback_models: FallbackModels = Field(default_factory=list)
    fallback_after: FallbackAfter = 60
    cache: bool = Field(False, description="Reuse the result of an identical job.")
    webhook_url: str | None = Field(None, description="Receives an event when the job ends.")
    metadata: Metadata = Field(default_factory=dict)


class ExpiresAfter(Schema):
    anchor: Literal["created_at"] = "created_at"
    # Parsing is not strict, because a multipart form sends the number as text.
    seconds: int = Field(gt=0, le=YEAR, strict=False)


class UploadRequest(Schema):
    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


class MultipartUploadRequest(UploadRequest):
    filename: str = Field(min_length=1, max_length=1024)
    bytes: int = Field(ge=0, description="The size of the whole file.")
    mime_type: str | None = Field(None, max_length=256, description="It is ignored.")


class CompleteUploadRequest(Schema):
    part_ids: list[str] = Field(
        max_length=MAX_PARTS, fail_fast=True, description="The parts, in the order of the file."
    )
    md5: str | None = Field(
        None, pattern="^[0-9a-fA-F]{32}$", description="The whole file's checksum, in hexadecimal."
    )


def window_seconds(window: str) -> int | None:
    if window == NO_DEADLINE:
        return None
    match = re.fullmatch(r"([0-9]{1,8})([smhd])", window)
    if not match or not 0 < (seconds := int(match[1]) * UNITS[match[2]]) <= YEAR:
        raise ValueError(f"Input should be like 30m, 24h or 7d, up to 365d, or be {NO_DEADLINE}")
    return seconds


def _validate_window(window: str) -> str:
    window_seconds(window)
    return window


CompletionWindow = Annotated[str, AfterValidator(_validate_window)]


class BatchRequest(Schema):
    input_file_id: str
    endpoint: EndpointPath
    completion_window: CompletionWindow = "24h"
    priority: PriorityName = "low"
    cache: bool = Field(False, description="Reuse the results of identical requests.")
    model: str | None = None
    pin_weights: bool = Field(False, description="Run only on the weights that begin the batch.")
    fallback_models: FallbackModels = Field(default_factory=list)
    fallback_after: FallbackAfter = 60
    webhook_url: str | None = None
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class RetryRequest(Schema):
    """A field that is left out takes its value from the batch that is retried."""

    completion_window: CompletionWindow | None = None
    priority: PriorityName | None = None
    cache: bool | None = None
    model: str | None = None
    pin_weights: bool | None = None
    fallback_models: FallbackModels | None = None
    fallback_after: FallbackAfter | None = None
    webhook_url: str | None = None
    metadata: Metadata | None = None
    max_tokens: int | None = Field(
        None, ge=1, lt=2**31, description="Also run the cut-off lines again, with this token limit."
    )


class BatchChanges(Schema):
    """A field that is left out keeps its current value."""

    completion_window: CompletionWindow | None = Field(
        None, description="Counted from the batch's creation."
    )
    priority: PriorityName | None = None
    paused: bool | None = None
    pin_weights: bool | None = None
    model: str | None = Field(None, description="Moves the lines that have not started.")


EventType = Literal[
    "job.completed",
    "job.failed",
    "job.cancelled",
    "job.expired",
    "batch.completed",
    "batch.failed",
    "batch.cancelled",
    "batch.expired",
    "response.completed",
    "response.failed",
    "response.cancelled",
    "response.incomplete",
    "route.rolled_back",
]
Name = Annotated[str, Field(max_length=256)]
SubscribedEvents = Annotated[list[EventType], Field(min_length=1, max_length=64)]


class EndpointRequest(Schema):
    name: Name = ""
    url: str
    event_types: SubscribedEvents


class EndpointChanges(Schema):
    name: Name | None = None
    url: str | None = None
    event_types: SubscribedEvents | None = None
    enabled: bool | None = Field(None, description="A new url also enables the endpoint.")


class RotationRequest(Schema):
    keep_old_secret_active_for_24_hours: bool = False


class SampleRequest(Schema):
    event_type: EventType


class QueueChoice(Schema):
    model: str | None = None
    priority: PriorityName | None = Field(None, description="All three priorities, if left out.")

    @property
    def priorities(self) -> list[Priority]:
        return [Priority.named(self.priority)] if self.priority else list(Priority)


def _validate_name(name: str) -> str:
    if not is_valid_name(name):
        raise ValueError(f"Input should be printable text of 1 to {MAX_NAME_BYTES} bytes")
    return name


class RouteRequest(Schema):
    """`guard` and `webhook_url` keep their current values if they are left out."""

    name: Annotated[str, AfterValidator(_validate_name)]
    shares: dict[str, Annotated[float, Field(gt=0, le=10**9)]] = Field(
        min_length=1, max_length=8, description="Each model's share. The first is the baseline."
    )
    guard: bool | None = Field(None, description="Take back a canary that is clearly worse.")
    webhook_url: str | None = Field(
        None, description="Receives an event when the guard acts. An empty string removes it."
    )
