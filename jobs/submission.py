"""What `POST /v1/jobs` takes."""

import json
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from jobs.bodies import BODIES, GenerationBody
from jobs.job import Json
from jobs.schema import Schema

MAX_METADATA_BYTES = 16 * 1024
YEAR = 365 * 86_400


def _small_enough(metadata: Json) -> Json:
    if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"Input should be at most {MAX_METADATA_BYTES:,} bytes of JSON")
    return metadata


EndpointName = Literal["/v1/chat/completions", "/v1/completions"]
PriorityName = Literal["high", "normal", "low"]
Metadata = Annotated[Json, AfterValidator(_small_enough)]


class Submission(Schema):
    endpoint: EndpointName = "/v1/chat/completions"
    body: Json = Field(description="Exactly what that endpoint takes.")
    priority: PriorityName = "normal"
    expires_in: float | None = Field(None, gt=0, le=YEAR, description="Seconds that it may wait.")
    webhook_url: str | None = Field(None, description="Told when the job ends.")
    metadata: Metadata = Field(default_factory=dict)

    def read_body(self) -> GenerationBody:
        return BODIES[self.endpoint].read(self.body, at=("body",))
