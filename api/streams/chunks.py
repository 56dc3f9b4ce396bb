"""Formats the stream of a chat completion or a text completion."""

from collections.abc import Iterator

from api.errors import refusal_for_job
from api.streams.formatter import ServerSentEvent, StreamFormatter
from jobs.model.bodies.base import Body
from jobs.model.job import Job, Json


class CompletionChunkFormatter(StreamFormatter):
    def __init__(self, job: Job, body: Body) -> None:
        is_chat = job.endpoint == "/v1/chat/completions"
        self._wants_usage = body.wants_usage_chunk
        self._envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{job.id.removeprefix('job_')}",
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(job.created_at),
            "model": job.model,
            **({"usage": None} if self._wants_usage else {}),
        }

    def delta(self, content: Json) -> Iterator[ServerSentEvent]:
        yield ServerSentEvent(None, self._envelope | {"choices": [content]})

    def closing(self, job: Job) -> Iterator[ServerSentEvent]:
        if job.result is None:
            yield self.error(refusal_for_job(job))
        elif self._wants_usage:
            # The last chunk carries the usage, and whatever else describes the whole answer.
            last: Json = (
                job.result | self._envelope | {"usage": job.result.get("usage"), "choices": []}
            )
            yield ServerSentEvent(None, last)
        yield ServerSentEvent(None, "[DONE]")
