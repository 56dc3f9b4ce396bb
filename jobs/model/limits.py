"""How much input is taken. Past a limit, the refusal names its option."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_request_bytes: int = 8 * 2**20  # of a JSON request, or of one line of a file
    max_json_depth: int = 64
    max_file_bytes: int = 8 * 2**30
    max_batch_requests: int = 1_000_000
    max_validation_errors: int = 100
    max_waiting_jobs: int = 100_000  # of one tenant, outside batches
    max_queue_seconds: float | None = None  # that a new job is expected to wait
