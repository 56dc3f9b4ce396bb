"""The rules that all request schemas share, and their errors as refusals."""

import hashlib
import json
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from jobs.model.errors import Refusal
from jobs.model.job import Json
from jobs.model.strict_json import Path, field_name

MAX_METADATA_BYTES = 16 * 1024


def _small_enough(metadata: Json) -> Json:
    if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"Input should be at most {MAX_METADATA_BYTES:,} bytes of JSON")
    return metadata


Metadata = Annotated[Json, AfterValidator(_small_enough)]


class Schema(BaseModel):
    """Null means "not given". A field that is neither declared nor listed below is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    # Fields that cannot change the answer.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Values that ask for nothing, even of fields that we do not support.
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        harmless, neutral = cls.harmless, cls.neutral
        tidy = {
            # A table with gaps saves its whole numbers as 40.0.
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None and name not in harmless and value not in neutral.get(name, ())
        }
        if len(tidy) > (known := len(cls.model_fields)):
            # Among these is an unknown name. An error for each of a million would take a gigabyte.
            return dict(islice(tidy.items(), known + 1))
        return tidy

    def fingerprint(self) -> str:
        """Equal for requests that differ only in spacing, key order or spelt-out defaults."""
        canonical = json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()

    @classmethod
    def read(cls, given: object, at: Path = ()) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # A misspelt field is also a missing one, and the spelling is the cause.
            fault = min(error.errors(include_url=False), key=lambda f: f["type"] == "missing")
            raise refusal_for(fault, (*at, *fault["loc"])) from None


def refusal_for(fault: Mapping[str, Any], path: Path) -> Refusal:
    """Words one of pydantic's faults."""
    name = field_name(path)
    match fault["type"]:
        case "missing":
            code, message = "missing_required_parameter", f"{name} is required."
        case "extra_forbidden":
            code, message = "unsupported_parameter", f"{name} is not a supported parameter."
        case "model_type" | "dict_type":
            code, message = "invalid_value", f"{name} should be an object."
        case _:
            code, message = (
                "invalid_value",
                f"{name}: {fault['msg'].removeprefix('Value error, ')}.",
            )
    return Refusal(message, code=code, param=name)
