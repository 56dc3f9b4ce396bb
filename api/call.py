"""A request that waits for its answer. It is a job like any other, of high priority."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from api.errors import refusal_of
from api.following import follow, unless_hung_up
from api.json_body import JsonBody
from api.service import KeyHeader, Tenant, TheService
from api.streams import script_for
from api.streams.relay import EventStream, relay
from jobs.bodies import EndpointName
from jobs.bodies.base import Body
from jobs.errors import Refusal, Unavailable
from jobs.job import Job, Json
from jobs.submission import AS_CALL, Source, Submission
from jobs.tables import to_json

Render = Callable[[Job], Json | None]


@dataclass
class Call:
    service: TheService
    tenant: Tenant
    request: Request
    given: JsonBody
    key_header: KeyHeader = None

    async def submit(self, endpoint: EndpointName, source: Source = AS_CALL) -> tuple[Job, Body]:
        submission = Submission.read({"endpoint": endpoint, "body": self.given})
        arguments = self.tenant, submission, source, self.key_header
        return await run_in_threadpool(self.service.submit, *arguments)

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
            events = relay(self.service, now, script_for(now, body))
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


TheCall = Annotated[Call, Depends()]
