"""Turns exceptions and failed jobs into HTTP errors in OpenAI's error format."""

import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jobs.model.errors import DiskFull, Refusal, Unavailable
from jobs.model.job import SERVER_ERROR_CODES, Job, Json
from jobs.model.schema import refusal_for

log = logging.getLogger(__name__)


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorEnvelope(BaseModel):
    error: Error


def envelope(status: int, code: str, message: str, param: str | None = None) -> Json:
    error = Error(message=message, type=_error_type(status), param=param, code=code)
    return ErrorEnvelope(error=error).model_dump()


def _error_type(status: int) -> str:
    if status >= 500:
        return "server_error"
    return "rate_limit_error" if status == 429 else "invalid_request_error"


def error_response(
    status: int,
    code: str,
    message: str,
    param: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    return JSONResponse(envelope(status, code, message, param), status, headers)


def refusal_for_job(job: Job) -> Refusal:
    """Return the HTTP error for a client that waited for a job which ended without a result."""
    if job.error is None:
        return Refusal(f"The job {job.id} was cancelled.", code="job_cancelled", status=409)
    status = 500 if job.error["code"] in SERVER_ERROR_CODES else 400
    return Refusal(job.error["message"], code=job.error["code"], status=status)


def service_unavailable(code: str, message: str) -> JSONResponse:
    return error_response(503, code, message, headers={"Retry-After": "2"})


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> JSONResponse:
        # Unless the error has a `retry_after`, tell the openai client not to retry. By default
        # that client retries a 409 or a 5xx.
        headers = {"x-should-retry": "false"}
        if error.retry_after:
            headers = {"Retry-After": str(error.retry_after)}
        elif error.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return error_response(error.status, error.code, error.message, error.param, headers)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        return await refused(request, refusal_for(fault, fault["loc"][1:]))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> JSONResponse:
        code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return error_response(error.status_code, code, message, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def disconnected(_: Request, __: ClientDisconnect) -> JSONResponse:
        return error_response(400, "incomplete_request", "The request was cut off.")

    @app.exception_handler(Unavailable)
    async def unavailable(_: Request, error: Unavailable) -> JSONResponse:
        log.warning("%s", error)
        if isinstance(error, DiskFull):
            return service_unavailable(
                "disk_full", "The database's disk has no room for this. Nothing was stored."
            )
        return service_unavailable(
            "database_unavailable", "The database is unavailable. Try again shortly."
        )

    @app.exception_handler(Exception)
    async def crashed(_: Request, __: Exception) -> JSONResponse:
        # uvicorn closes the connection after an exception. A client that was not told so could send
        # its next request there, and get no answer.
        message, headers = "The server failed; its log has the cause.", {"Connection": "close"}
        return error_response(500, "internal_error", message, headers=headers)
