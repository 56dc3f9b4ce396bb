"""A batch and its statuses. `jobs/batches/lifecycle.py` has the transitions between them."""

from dataclasses import dataclass
from enum import StrEnum

from jobs.model.batch_summary import BatchSummary
from jobs.model.job import Json, Priority

LINE_DIGITS = 8


class BatchStatus(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    CANCELLING = "cancelling"
    FINALIZING = "finalizing"  # The deadline has passed, and the remaining lines are being expired.
    COMPLETED = "completed"
    FAILED = "failed"  # The input failed validation, and no line has run.
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def has_ended(self) -> bool:
        return self in (self.COMPLETED, self.FAILED, self.CANCELLED, self.EXPIRED)


@dataclass(frozen=True, slots=True)
class Batch:
    """A row of the `batches` table, whose columns are explained in `jobs/db/tables/batches.py`."""

    id: str
    tenant: str
    endpoint: str
    input_file_id: str
    retry_of: str | None
    model_override: str | None
    default_model: str | None
    model: str | None
    priority: Priority
    status: BatchStatus
    completion_window: str
    created_at: float
    expires_at: float | None
    validated_at: float | None
    cancelling_at: float | None
    finished_at: float | None
    bytes_read: int
    lines_read: int
    lines_swept: int
    total: int
    completed: int
    failed: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    output_file_id: str | None
    error_file_id: str | None
    output_seconds: int | None
    webhook_url: str | None
    errors: list[Json]
    metadata: Json | None
    place: float
    paused: bool
    cache: bool
    fallback_models: list[str]
    fallback_after: float
    reasoning_tokens: int
    lines_summarised: int
    summary: Json | None
    retry_max_tokens: int | None
    pin_weights: bool
    answered_by: list[list[str]]
    routed: dict[str, str]
    retried_by: str | None  # This is the id of the batch's latest retry.

    @property
    def whole_summary(self) -> BatchSummary | None:
        """Return the summary of the ended lines, or None if an earlier release ended any."""
        is_whole = self.lines_summarised == self.completed + self.failed
        return BatchSummary.read(self.summary) if is_whole else None

    @property
    def num_cut_off(self) -> int:
        return BatchSummary.read(self.summary).cut_off.count

    def lines_to_retry(self, max_tokens: int | None) -> int:
        """Count the lines that a retry takes. With a new token limit, it takes cut-off ones too."""
        return self.failed + (self.num_cut_off if max_tokens else 0)


def line_id(batch_id: str, number: int) -> str:
    """Return the job id of a batch's line.

    A batch's lines form one range of the `jobs` table's primary key, in the order of the file.
    """
    return f"job_{batch_id.removeprefix('batch_')[:-LINE_DIGITS]}{number:0{LINE_DIGITS}x}"


def line_number(job_id: str) -> int:
    return int(job_id[-LINE_DIGITS:], 16)
