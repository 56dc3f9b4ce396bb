"""The limits on what the service accepts. A refusal names the option that sets the limit."""

from dataclasses import dataclass

# Blank lines are not requests, but they are limited too: a file may have at most this many times
# `--max-batch-requests` lines in all.
MAX_LINES_PER_REQUEST = 4
# Rows are read, written and sent in groups of about this many bytes. A larger row goes alone.
GROUP_BYTES = 4 * 2**20
DATABASE_TIMEOUT = 30.0
# A request may have this many images, whose files have this many bytes in all.
MAX_IMAGES, MAX_IMAGE_BYTES = 32, 20 * 2**20
MAX_PIXELS_PER_REQUEST = 128_000_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    # This limit applies to a JSON request, and to each line of a batch's file.
    max_request_bytes: int = 8 * 2**20
    max_json_depth: int = 64
    max_file_bytes: int = 8 * 2**30
    max_batch_requests: int = 1_000_000
    max_validation_errors: int = 100
    # This limit is per tenant, and the lines of batches do not count. Low-priority jobs are refused
    # a little before it is reached.
    max_waiting_jobs: int = 100_000
    # A new job outside a batch is refused if it is expected to wait longer than this to start.
    max_queue_seconds: float | None = None

    @property
    def max_lines(self) -> int:
        return MAX_LINES_PER_REQUEST * self.max_batch_requests
