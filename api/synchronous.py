"""A request that waits for its answer. It is a job like any other, of high priority."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from api.dependencies import KeyHeader, Tenant, TheService
from api.errors import refusal_of
from api.json_body import JsonBody
from api.streams import formatter_for
from api.streams.follow import follow, unless_hung_up
from api.streams.relay import EventStream, relay
from jobs.model.api_requests import JobRequest
from jobs.model.bodies import EndpointName
from jobs.model.bodies.base import Body
from jobs.model.errors import Refusal, Unavailable
from jobs.model.job import Job, Json
from jobs.model.strict_json import to_json
from jobs.queue.submit import SYNCHRONOUS, SubmitMode

Render = Callable[[Job], Json | None]


@dataclass
class SynchronousRequest:
    service: TheService
    tenant: Tenant
    request: Request
    given: JsonBody
    key_header: KeyHeader = None

    async def submit(
        self, endpoint: EndpointName, mode: SubmitMode = SYNCHRONOUS
    ) -> tuple[Job, Body]:
        job_request = JobRequest.read({"endpoint": endpoint, "body": self.given})
        arguments = self.tenant, job_request, mode, self.key_header
        return await run_in_threadpool(self.service.submitter.submit, *arguments)

    async def answer(
        self, job: Job, body: Body, render: Render = lambda job: job.result
    ) -> Response:
        """A stream starts with its first text, so that a bad request still gets its status."""
        try:
            waiting = self._first_news(job, with_deltas=body.is_streamed)
            now = await unless_hung_up(self.request.receive, waiting)
        except BaseException:
            await self._abandon(job)
            raise
        if body.is_streamed:
            events = relay(self.service, now, formatter_for(now, body))
            response: Response = EventStream(events, afterwards=lambda: self._abandon(job))
        else:
            response = Response(to_json(render(now)), media_type="application/json")
        response.headers["X-Request-Id"] = job.id
        return response

    async def _first_news(self, job: Job, *, with_deltas: bool) -> Job:
        async with contextlib.aclosing(follow(self.service, job, with_deltas=with_deltas)) as news:
            async for now, deltas, _ in news:
                if deltas or now.result:
                    return now
        raise refusal_of(now)

    async def _abandon(self, job: Job) -> None:
        """Frees its slot, unless the caller can come back for it with the same key."""
        if not self.key_header:
            with contextlib.suppress(Refusal, Unavailable):
                await run_in_threadpool(self.service.jobs.cancel, job.tenant, job.id)


TheSynchronousRequest = Annotated[SynchronousRequest, Depends()]
