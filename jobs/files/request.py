"""What `POST /v1/files` takes beside the file."""

from typing import Literal

from pydantic import Field

from jobs.schema import Schema
from jobs.submission import YEAR


class ExpiresAfter(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(gt=0, le=YEAR, strict=False)  # a form has only text


class UploadRequest(Schema):
    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None
