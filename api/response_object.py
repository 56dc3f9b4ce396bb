"""A job of /v1/responses, as OpenAI's response."""

from api.errors import refusal_of
from jobs.bodies.responses import ResponseBody
from jobs.job import Job, Json
from jobs.responses import response_object, status_of


def response_of(job: Job, body: ResponseBody) -> Json:
    if job.result:
        times = {"created_at": int(job.created_at), "completed_at": int(job.finished_at or 0)}
        return job.result | times
    response = unanswered(job, body, status_of(job.status, None))
    if job.error:
        code = "server_error" if refusal_of(job).status >= 500 else "invalid_prompt"
        response["error"] = {"code": code, "message": job.error["message"]}
    return response


def unanswered(job: Job, body: ResponseBody, status: str) -> Json:
    return response_object(job.id, job.model, body, status) | {"created_at": int(job.created_at)}
