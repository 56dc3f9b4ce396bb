"""What the routes of webhook endpoints take."""

from typing import Annotated

from pydantic import Field

from jobs.schema import Schema
from jobs.webhooks.outbox import EventType

Name = Annotated[str, Field(max_length=256)]
EventTypes = Annotated[list[EventType], Field(min_length=1, max_length=64)]


class EndpointRequest(Schema):
    name: Name = ""
    url: str
    event_types: EventTypes


class EndpointChanges(Schema):
    name: Name | None = None
    url: str | None = None
    event_types: EventTypes | None = None
    enabled: bool | None = Field(None, description="A new url enables it too.")


class RotationRequest(Schema):
    keep_old_secret_active_for_24_hours: bool = False


class SampleRequest(Schema):
    event_type: EventType
