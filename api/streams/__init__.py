"""Server-sent events. They are made from what is stored, so every reading gives the same ones."""

from api.streams.chunks import Chunks
from api.streams.formatter import StreamFormatter
from api.streams.response_events import ResponseEvents
from jobs.model.bodies.base import Body, GenerationBody
from jobs.model.bodies.responses import ResponseBody
from jobs.model.job import Job


def formatter_for(job: Job, body: Body) -> StreamFormatter:
    if isinstance(body, ResponseBody):
        return ResponseEvents(job, body)
    return Chunks(job, body) if isinstance(body, GenerationBody) else StreamFormatter()
