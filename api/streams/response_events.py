"""Formats the Responses API's objects and events. A result is one message with one text part."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from api.errors import refusal_for_job
from api.streams.formatter import ServerSentEvent, StreamFormatter
from jobs.model.bodies.responses import ResponseBody
from jobs.model.job import Job, Json, Status
from jobs.model.responses_api import message_item, response_object, status_of, text_part


class ResponseEventFormatter(StreamFormatter):
    def __init__(self, job: Job, body: ResponseBody) -> None:
        self._job, self._body = job, body
        self._numbers = count()
        self._has_begun = False
        self._message = message_item(job.id, "in_progress")
        self._position = {"item_id": self._message["id"], "output_index": 0, "content_index": 0}

    def opening(self) -> Iterator[ServerSentEvent]:
        status = "queued" if self._body.background else "in_progress"
        yield self._event(
            "created", response=response_without_output(self._job, self._body, status)
        )

    def delta(self, content: Json) -> Iterator[ServerSentEvent]:
        if not self._has_begun:
            self._has_begun = True
            started = response_without_output(self._job, self._body, "in_progress")
            yield self._event("in_progress", response=started)
            yield self._event("output_item.added", output_index=0, item=self._message)
            yield self._event("content_part.added", **self._position, part=text_part(""))
        if text := content["text"]:
            yield self._event("output_text.delta", **self._position, delta=text, logprobs=[])

    def closing(self, job: Job) -> Iterator[ServerSentEvent]:
        if job.status == Status.CANCELLED:
            # OpenAI has no event for a cancelled response, so an `error` event is sent instead.
            refusal = refusal_for_job(job)
            cause = {"code": refusal.code, "message": refusal.message, "param": None}
            yield ServerSentEvent(
                "error", {"type": "error", "sequence_number": next(self._numbers), **cause}
            )
            return
        response = response_of(job, self._body)
        for item in response["output"]:
            (part,) = item["content"]
            if not self._has_begun:
                # A response created without `stream` stored no pieces, so send the text whole.
                yield from self.delta(part)
            yield self._event("output_text.done", **self._position, text=part["text"], logprobs=[])
            yield self._event("content_part.done", **self._position, part=part)
            yield self._event("output_item.done", output_index=0, item=item)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: Any) -> ServerSentEvent:
        name = f"response.{kind}"
        return ServerSentEvent(
            name, {"type": name, "sequence_number": next(self._numbers), **fields}
        )


def response_of(job: Job, body: ResponseBody) -> Json:
    if job.result:
        times = {"created_at": int(job.created_at), "completed_at": int(job.finished_at or 0)}
        return job.result | times
    response = response_without_output(job, body, status_of(job.status, None))
    if job.error:
        code = "server_error" if refusal_for_job(job).status >= 500 else "invalid_prompt"
        response["error"] = {"code": code, "message": job.error["message"]}
    return response


def response_without_output(job: Job, body: ResponseBody, status: str) -> Json:
    return response_object(job.id, job.model, body, status) | {"created_at": int(job.created_at)}
