"""Formats the Responses API's objects and events.

A result may hold reasoning, a message and function calls. The first two have one part each, whose
text is streamed. Function calls are sent whole, at the end.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

from api.errors import refusal_for_job
from api.streams.formatter import ServerSentEvent, StreamFormatter
from jobs.model.bodies import AnyResponseBody
from jobs.model.errors import Refusal
from jobs.model.job import Job, Json, Status
from jobs.model.responses_api import (
    message_item,
    reasoning_item,
    reasoning_part,
    response_object,
    status_of,
    text_part,
)


class StreamedItem(NamedTuple):
    """A type of output item whose text is streamed."""

    delta_field: str  # A stored delta holds a piece of the item's text under this name.
    make_item: Callable[[str, str], Json]
    make_part: Callable[[str], Json]
    event: str
    event_fields: Json


STREAMED_ITEMS = {
    "reasoning": StreamedItem("reasoning", reasoning_item, reasoning_part, "reasoning_text", {}),
    "message": StreamedItem("text", message_item, text_part, "output_text", {"logprobs": []}),
}


class ResponseEventFormatter(StreamFormatter):
    def __init__(self, job: Job, body: AnyResponseBody) -> None:
        self._job, self._body = job, body
        self._numbers = count()
        # These fields locate each item that has been announced, by the item's id.
        self._positions: dict[str, Json] = {}
        # The reasoning is finished as soon as the message begins, so its text is kept until then.
        self._reasoning: list[str] = []
        self._finished: set[str] = set()

    def opening(self) -> Iterator[ServerSentEvent]:
        status = "queued" if self._body.background else "in_progress"
        yield self._event(
            "created", response=response_without_output(self._job, self._body, status)
        )

    def delta(self, content: Json) -> Iterator[ServerSentEvent]:
        for kind in STREAMED_ITEMS.values():
            if (text := content.get(kind.delta_field)) is None:
                continue
            item = kind.make_item(self._job.id, "in_progress")
            if item["type"] == "reasoning":
                self._reasoning.append(text)
            elif self._reasoning:
                thought, self._reasoning = "".join(self._reasoning), []
                yield from self._finish(reasoning_item(self._job.id, "completed", thought))
            if is_new := item["id"] not in self._positions:
                yield from self._add(item)
            position = self._positions[item["id"]] | {"content_index": 0}
            if is_new:
                yield self._event("content_part.added", **position, part=kind.make_part(""))
            if text:
                yield self._event(
                    f"{kind.event}.delta", **position, delta=text, **kind.event_fields
                )

    def closing(self, job: Job) -> Iterator[ServerSentEvent]:
        if job.status == Status.CANCELLED:
            # OpenAI has no event for a cancelled response, so an `error` event is sent instead.
            yield ServerSentEvent("error", self._typed_error(refusal_for_job(job)))
            return
        response = response_of(job, self._body)
        for item in response["output"]:
            yield from self._finish(item)
        yield self._event(response["status"], response=response)

    def _error_fields(self, refusal: Refusal) -> Json:
        # The openai client raises an exception only for the fields that a chat stream's error has.
        return self._typed_error(refusal) | super()._error_fields(refusal)

    def _typed_error(self, refusal: Refusal) -> Json:
        cause = {"code": refusal.code, "message": refusal.message, "param": None}
        return {"type": "error", "sequence_number": next(self._numbers), **cause}

    def _finish(self, item: Json) -> Iterator[ServerSentEvent]:
        if item["id"] not in self._finished:
            self._finished.add(item["id"])
            if kind := STREAMED_ITEMS.get(item["type"]):
                yield from self._finish_text(item, kind)
            else:
                yield from self._whole_call(item)
            index = self._positions[item["id"]]["output_index"]
            yield self._event("output_item.done", output_index=index, item=item)

    def _add(self, item: Json) -> Iterator[ServerSentEvent]:
        index = len(self._positions)
        if index == 0:
            started = response_without_output(self._job, self._body, "in_progress")
            yield self._event("in_progress", response=started)
        self._positions[item["id"]] = {"item_id": item["id"], "output_index": index}
        yield self._event("output_item.added", output_index=index, item=item)

    def _finish_text(self, item: Json, kind: StreamedItem) -> Iterator[ServerSentEvent]:
        (part,) = item["content"]
        if item["id"] not in self._positions:
            # A response created without `stream` stored no pieces, so send the text whole.
            yield from self.delta({kind.delta_field: part["text"]})
        position = self._positions[item["id"]] | {"content_index": 0}
        yield self._event(f"{kind.event}.done", **position, text=part["text"], **kind.event_fields)
        yield self._event("content_part.done", **position, part=part)

    def _whole_call(self, item: Json) -> Iterator[ServerSentEvent]:
        yield from self._add(item | {"arguments": "", "status": "in_progress"})
        position, arguments = self._positions[item["id"]], item["arguments"]
        yield self._event("function_call_arguments.delta", **position, delta=arguments)
        yield self._event(
            "function_call_arguments.done", **position, name=item["name"], arguments=arguments
        )

    def _event(self, kind: str, **fields: Any) -> ServerSentEvent:
        name = f"response.{kind}"
        return ServerSentEvent(
            name, {"type": name, "sequence_number": next(self._numbers), **fields}
        )


def response_of(job: Job, body: AnyResponseBody) -> Json:
    if job.result:
        times = {"created_at": int(job.created_at), "completed_at": int(job.finished_at or 0)}
        return job.result | times
    response = response_without_output(job, body, status_of(job.status, None))
    if job.error:
        code = "server_error" if refusal_for_job(job).status >= 500 else "invalid_prompt"
        response["error"] = {"code": code, "message": job.error["message"]}
    return response


def response_without_output(job: Job, body: AnyResponseBody, status: str) -> Json:
    return response_object(job.id, job.model, body, status) | {"created_at": int(job.created_at)}
