"""Reads a batch file here, so that its faults are known before a model loads or a byte is sent."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from jobs.ingest.parser import (
    EMPTY,
    FATAL_CODES,
    BatchLine,
    ValidationFailure,
    mismatched,
    read_lines,
    repeated,
    too_many,
)
from jobs.model.bodies import BODIES
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.errors import ConfigurationError, Refusal
from jobs.model.limits import Limits

MODELS_NOTED = 10


@dataclass
class Survey:
    digest: str
    endpoint: str = ""
    num_requests: int = 0
    models: set[str] = field(default_factory=set)
    faults: list[ValidationFailure] = field(default_factory=list)  # with any, nothing can run
    num_refused: int = 0
    refused: list[ValidationFailure] = field(
        default_factory=list
    )  # the first of the lines that would fail


def survey_file(path: Path, limits: Limits) -> Survey:
    try:
        if path.exists() and not path.is_file():
            raise ConfigurationError(f"{path} is not a plain file, which resuming needs")
        with path.open("rb") as file:
            survey = Survey(hashlib.file_digest(file, "sha256").hexdigest())
            file.seek(0)
            first_lines: dict[bytes, int] = {}
            for item in read_lines(file, limits):
                fault = (
                    item
                    if isinstance(item, ValidationFailure)
                    else _note(survey, item, first_lines, limits)
                )
                if fault:
                    survey.faults.append(fault)
                    is_full = len(survey.faults) == limits.max_validation_errors
                    if is_full or fault.code in FATAL_CODES:
                        break
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}") from error
    if not survey.num_requests and not survey.faults:
        survey.faults.append(EMPTY)
    return survey


def _likely_endpoint(line: BatchLine) -> str:
    if "input" in line.body:
        is_embedding = line.body.keys() <= {*EmbeddingBody.model_fields, *EmbeddingBody.harmless}
        return "/v1/embeddings" if is_embedding else "/v1/responses"
    return "/v1/completions" if "prompt" in line.body else "/v1/chat/completions"


def _note(
    survey: Survey, line: BatchLine, first_lines: dict[bytes, int], limits: Limits
) -> ValidationFailure | None:
    if survey.num_requests == limits.max_batch_requests:
        return too_many(line.number, limits)
    if line.endpoint not in (None, *BODIES):
        message = f"The url is {line.endpoint!r:.100}, and should be {' or '.join(BODIES)}."
        return ValidationFailure(line.number, "invalid_value", message, "url")
    survey.endpoint = survey.endpoint or line.endpoint or _likely_endpoint(line)
    if fault := mismatched(line, survey.endpoint):
        return fault
    survey.num_requests += 1
    short_id = hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest()
    if (first := first_lines.setdefault(short_id, line.number)) != line.number:
        return repeated(line.number, line.custom_id, first)
    try:
        model = line.read_body(survey.endpoint, limits).model
    except Refusal as refusal:
        survey.num_refused += 1
        if len(survey.refused) < limits.max_validation_errors:
            survey.refused.append(
                ValidationFailure(line.number, refusal.code, refusal.message, refusal.param)
            )
    else:
        if model and len(survey.models) < MODELS_NOTED:
            survey.models.add(model)
    return None
