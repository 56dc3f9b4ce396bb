"""Server-sent events. They are made from what is stored, so every reading gives the same ones."""

from api.streams.chunks import Chunks
from api.streams.response_events import ResponseEvents
from api.streams.script import Script
from jobs.bodies.base import Body, GenerationBody
from jobs.bodies.responses import ResponseBody
from jobs.job import Job


def script_for(job: Job, body: Body) -> Script:
    if isinstance(body, ResponseBody):
        return ResponseEvents(job, body)
    return Chunks(job, body) if isinstance(body, GenerationBody) else Script()
