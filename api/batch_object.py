"""A batch as OpenAI shows it, with a few fields more."""

from typing import Literal, Self

from pydantic import BaseModel

from api.pages import whole_seconds
from jobs.batches.batch import Batch, BatchStatus
from jobs.job import Json


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Usage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class BatchError(BaseModel):
    code: str
    message: str
    param: str | None
    line: int | None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class BatchObject(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    priority: str
    paused: bool
    cache: bool
    status: BatchStatus
    input_file_id: str
    retry_of: str | None
    completion_window: str
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    request_counts: RequestCounts
    usage: Usage
    created_at: int
    expires_at: int | None
    estimated_finish_at: int | None
    in_progress_at: int | None
    cancelling_at: int | None
    finalizing_at: int | None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelled_at: int | None = None
    expired_at: int | None = None
    metadata: Json | None

    @classmethod
    def of(cls, batch: Batch, estimated_finish_at: float | None = None) -> Self:
        values = {name: getattr(batch, name) for name in cls.model_fields if hasattr(batch, name)}
        finalizing_at = {
            BatchStatus.COMPLETED: batch.finished_at,
            BatchStatus.FINALIZING: batch.expires_at,
            BatchStatus.EXPIRED: batch.expires_at,
        }
        times = {name: value for name, value in values.items() if name.endswith("_at")}
        times.update(
            in_progress_at=batch.validated_at,
            finalizing_at=finalizing_at.get(batch.status),
            estimated_finish_at=estimated_finish_at,
        )
        if batch.status.has_ended:
            times[f"{batch.status}_at"] = batch.finished_at
        counts = RequestCounts(total=batch.total, completed=batch.completed, failed=batch.failed)
        values.update(
            {name: whole_seconds(time) for name, time in times.items()},
            priority=batch.priority.label,
            errors={"data": batch.errors} if batch.status == BatchStatus.FAILED else None,
            request_counts=counts if batch.validated_at else RequestCounts(),
            usage=Usage(
                input_tokens=batch.input_tokens,
                input_tokens_details={"cached_tokens": batch.cached_tokens},
                output_tokens=batch.output_tokens,
                output_tokens_details={"reasoning_tokens": 0},
                total_tokens=batch.input_tokens + batch.output_tokens,
            ),
        )
        return cls(**values)
