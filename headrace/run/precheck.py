"""Validates a batch file locally, before a model is loaded or anything is uploaded."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gpu_worker.runtime.upstream.source import AnySource, UpstreamSource
from headrace.run.input_file import InputFile
from jobs.files.compression import check_gzip
from jobs.ingest.parser import (
    EMPTY,
    FATAL_CODES,
    BatchLine,
    ValidationFailure,
    check_endpoint,
    duplicate_custom_id,
    read_lines,
    too_many_requests,
)
from jobs.model.api_requests import ENDPOINTS
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.catalog import Catalog
from jobs.model.errors import Refusal
from jobs.model.limits import Limits

MAX_MODELS_RECORDED = 100
# A line may name a model with megabytes of text, but a name longer than this cannot be loaded.
MAX_NAME_LENGTH = 4096


class Models(NamedTuple):
    """The models against which lines are checked."""

    catalog: Catalog
    override: str | None  # This model runs every line, whichever the line names.

    @classmethod
    def any_one(cls, *, is_upstream: bool) -> Self:
        """Check every line for one model, whose name does not matter."""
        name = "model"
        return cls(Catalog([name], name, frozenset([name] if is_upstream else [])), name)

    @classmethod
    def among(cls, sources: Sequence[AnySource]) -> Self:
        """Check each line for the one of these models that it names."""
        upstream = frozenset(s.name for s in sources if isinstance(s, UpstreamSource))
        return cls(Catalog([source.name for source in sources], None, upstream), None)


@dataclass
class PrecheckReport:
    """What was found by reading a whole batch file."""

    endpoint: str = ""
    num_requests: int = 0
    models: set[str] = field(default_factory=set)
    # Any of these errors keeps the whole file from running.
    file_errors: list[ValidationFailure] = field(default_factory=list)
    # A line with an invalid body fails without stopping the others. All such lines are counted, and
    # the errors of the first `max_validation_errors` are kept.
    num_invalid_lines: int = 0
    line_errors: list[ValidationFailure] = field(default_factory=list)


def precheck_file(file: InputFile, limits: Limits, models: Models) -> PrecheckReport:
    report, line_by_id_hash = PrecheckReport(), dict[bytes, int]()
    try:
        if file.is_gzip:
            size = file.raw.seek(0, os.SEEK_END)
            check_gzip(file.as_given(), size, limits)
    except Refusal as refusal:
        return PrecheckReport(file_errors=[ValidationFailure(None, refusal.code, refusal.message)])
    for item in read_lines(file.expanded(), limits):
        failure = (
            item
            if isinstance(item, ValidationFailure)
            else _check_line(report, item, line_by_id_hash, limits, models)
        )
        if failure:
            report.file_errors.append(failure)
            is_full = len(report.file_errors) == limits.max_validation_errors
            if is_full or failure.code in FATAL_CODES:
                break
    if not report.num_requests and not report.file_errors:
        report.file_errors.append(EMPTY)
    return report


def _likely_endpoint(line: BatchLine) -> str:
    if "documents" in line.body and "query" in line.body:
        return "/v1/rerank"
    if "input" in line.body:
        is_embedding = line.body.keys() <= {
            *EmbeddingBody.model_fields,
            *EmbeddingBody.ignored_fields,
        }
        return "/v1/embeddings" if is_embedding else "/v1/responses"
    return "/v1/completions" if "prompt" in line.body else "/v1/chat/completions"


def _check_line(
    report: PrecheckReport,
    line: BatchLine,
    line_by_id_hash: dict[bytes, int],
    limits: Limits,
    models: Models,
) -> ValidationFailure | None:
    """Add one line to the report. Return an error if the line makes the whole file invalid."""
    if report.num_requests == limits.max_batch_requests:
        return too_many_requests(line.number, limits)
    if line.endpoint not in (None, *ENDPOINTS):
        message = f"The url is {line.endpoint!r:.100}, and should be {' or '.join(ENDPOINTS)}."
        return ValidationFailure(line.number, "invalid_value", message, "url")
    report.endpoint = report.endpoint or line.endpoint or _likely_endpoint(line)
    if failure := check_endpoint(line, report.endpoint):
        return failure
    report.num_requests += 1
    id_hash = hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest()
    if (first := line_by_id_hash.setdefault(id_hash, line.number)) != line.number:
        return duplicate_custom_id(line.number, line.custom_id, first)
    try:
        model = line.read_body(report.endpoint, limits, models.catalog, models.override).model
        models.catalog.resolve(models.override or model, endpoint=report.endpoint)
    except Refusal as refusal:
        report.num_invalid_lines += 1
        if len(report.line_errors) < limits.max_validation_errors:
            report.line_errors.append(
                ValidationFailure(line.number, refusal.code, refusal.message, refusal.param)
            )
    else:
        if model and len(report.models) < MAX_MODELS_RECORDED:
            report.models.add(model[:MAX_NAME_LENGTH])
    return None
