"""What `POST /v1/jobs` takes."""

import hashlib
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


class Submission(Schema):
    endpoint: Literal["/v1/chat/completions", "/v1/completions"] = "/v1/chat/completions"
    body: Json = Field(description="Exactly what that endpoint takes.")
    priority: Literal["high", "normal", "low"] = "normal"
    expires_in: float | None = Field(None, gt=0, le=YEAR, description="Seconds that it may wait.")
    metadata: Annotated[Json, AfterValidator(_small_enough)] = Field(default_factory=dict)

    def read_body(self) -> GenerationBody:
        return BODIES[self.endpoint].read(self.body, at=("body",))

    def fingerprint(self) -> str:
        """Equal for requests that differ only in spacing, key order or spelt-out defaults."""
        canonical = json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()
