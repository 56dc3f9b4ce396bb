"""Turns an exception into the failure of the one job that caused it."""

import logging

from gpu_worker.engine.errors import RequestError
from jobs.model.attempt import Attempt, Outcome
from jobs.model.errors import Refusal
from jobs.model.job import WORKER_ERROR

log = logging.getLogger(__name__)


def failure_of(attempt: Attempt, error: BaseException) -> Outcome:
    """Return the job's outcome. An unexpected exception is logged, and blames no caller.

    A panic in a Rust library, such as the tokenizer, is a BaseException but no Exception.
    """
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    if isinstance(error, RequestError | Refusal):
        return Outcome(attempt, error={"code": error.code, "message": error.message})
    log.error("The job %s failed unexpectedly", attempt.job_id, exc_info=error)
    message = "The worker failed on this job; its log has the cause."
    return Outcome(attempt, error={"code": WORKER_ERROR, "message": message})
