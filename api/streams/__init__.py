"""Streams a job's output as server-sent events, built from the output stored in the database."""

from api.streams.chunks import CompletionChunkFormatter
from api.streams.formatter import StreamFormatter
from api.streams.response_events import ResponseEventFormatter
from jobs.model.bodies.base import Body, GenerationBody
from jobs.model.bodies.responses import ResponseBody
from jobs.model.job import Job


def formatter_for(job: Job, body: Body) -> StreamFormatter:
    if isinstance(body, ResponseBody):
        return ResponseEventFormatter(job, body)
    return (
        CompletionChunkFormatter(job, body)
        if isinstance(body, GenerationBody)
        else StreamFormatter()
    )
