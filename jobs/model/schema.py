"""The base class of all request schemas, and the translation of their errors to refusals."""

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


def _limit_metadata_size(metadata: Json) -> Json:
    if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"Input should be at most {MAX_METADATA_BYTES:,} bytes of JSON")
    return metadata


Metadata = Annotated[Json, AfterValidator(_limit_metadata_size)]


class Schema(BaseModel):
    """The base of all request schemas. A null counts as a field that was left out.

    An undeclared field is refused, unless one of the class variables below says to ignore it.
    """

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    # These fields are accepted and ignored, because the service does not need them to answer.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # This maps a field to values that request no feature, such as `n=1`. A field with such a value
    # is dropped, so it is accepted even if the schema does not declare the field.
    ignored_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        ignored_fields, ignored_values = cls.ignored_fields, cls.ignored_values
        kept = {
            # A whole float such as 40.0 is accepted as an integer, because data frame libraries
            # write integers that way when their column has missing values.
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None
            and name not in ignored_fields
            and value not in ignored_values.get(name, ())
        }
        if len(kept) > (known := len(cls.model_fields)):
            # There are more fields than the schema has, so the first `known + 1` include an unknown
            # field. The rest are dropped, because a million errors would take a gigabyte of memory.
            return dict(islice(kept.items(), known + 1))
        return kept

    def fingerprint(self) -> str:
        """Hash the parsed request, ignoring key order and any fields that equal their defaults."""
        canonical = json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()

    @classmethod
    def read(cls, given: object, at: Path = ()) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # Pydantic reports a misspelt required field as both unknown and missing. The unknown
            # name is the more helpful error, so any other error is preferred to "missing".
            detail = min(error.errors(include_url=False), key=lambda f: f["type"] == "missing")
            raise refusal_for(detail, (*at, *detail["loc"])) from None


def refusal_for(detail: Mapping[str, Any], path: Path) -> Refusal:
    """Turn one of pydantic's validation errors into a Refusal that names the field."""
    name = field_name(path)
    match detail["type"]:
        case "missing":
            code, message = "missing_required_parameter", f"{name} is required."
        case "extra_forbidden":
            code, message = "unsupported_parameter", f"{name} is not a supported parameter."
        case "model_type" | "dict_type":
            code, message = "invalid_value", f"{name} should be an object."
        case _:
            fault = detail["msg"].removeprefix("Value error, ")
            code, message = "invalid_value", f"{name or 'The request'}: {fault}."
    return Refusal(message, code=code, param=name)
