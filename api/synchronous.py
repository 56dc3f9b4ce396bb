"""Serves requests that wait for their answer, such as chat completions.

Such a request is queued as a job, at high priority if the tenant's quota allows it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from api.dependencies import IdempotencyKeyHeader, ServiceDep, TenantDep
from api.errors import refusal_for_job
from api.json_body import JsonBody
from api.streams import formatter_for, sse
from api.streams.updates import cancel_on_disconnect, job_updates
from jobs.model import via
from jobs.model.api_requests import JobRequest
from jobs.model.bodies.base import Body
from jobs.model.errors import Unavailable
from jobs.model.job import Job, Json
from jobs.model.strict_json import to_json
from jobs.queue.submit import SYNCHRONOUS, SubmitMode

Render = Callable[[Job], Json | None]


@dataclass
class SynchronousRequest:
    service: ServiceDep
    tenant: TenantDep
    request: Request
    payload: JsonBody
    idempotency_key: IdempotencyKeyHeader = None

    async def submit(self, endpoint: str, mode: SubmitMode = SYNCHRONOUS) -> tuple[Job, Body]:
        job_request = JobRequest.model_construct(endpoint=endpoint, body=self.payload)
        via_header = self.request.headers.get(via.HEADER)
        arguments = self.tenant, job_request, mode, self.idempotency_key, via_header
        return await run_in_threadpool(self.service.submitter.submit, *arguments)

    async def respond(
        self, job: Job, body: Body, render: Render = lambda job: job.result
    ) -> Response:
        """Wait for the job, and return its result or its event stream.

        A stream's headers wait for the first output, or until the first keep-alive is due. If the
        worker rejects the request before then, the client still gets an HTTP error status.
        """
        started_at = time.monotonic()
        try:
            waiting = self._wait_to_stream(job) if body.is_streamed else self._wait_for_output(job)
            latest = await cancel_on_disconnect(self.request.receive, waiting)
        except BaseException:
            await self._abandon(job)
            raise
        if body.is_streamed:
            formatter = formatter_for(latest, body)
            events = sse.event_frames(self.service, latest, formatter, needs_output=True)
            response: Response = sse.EventStream(events, lambda: self._abandon(job), started_at)
        else:
            response = Response(to_json(render(latest)), media_type="application/json")
        response.headers["X-Request-Id"] = job.id
        return response

    async def _wait_to_stream(self, job: Job) -> Job:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(sse.KEEP_ALIVE_SECONDS):
                return await self._wait_for_output(job, with_deltas=True)
        return job

    async def _wait_for_output(self, job: Job, *, with_deltas: bool = False) -> Job:
        async with contextlib.aclosing(
            job_updates(self.service, job, with_deltas=with_deltas)
        ) as updates:
            async for latest, deltas, *_ in updates:
                if deltas or latest.result:
                    return latest
        raise refusal_for_job(latest)

    async def _abandon(self, job: Job) -> None:
        """Cancel the job if it has not ended, because the client is no longer waiting for it.

        A job with an idempotency key keeps running, so that a retry with that key gets its result.
        """
        if not self.idempotency_key:
            with contextlib.suppress(Unavailable):
                await run_in_threadpool(self.service.jobs.abandon, job.tenant, job.id)


SynchronousRequestDep = Annotated[SynchronousRequest, Depends()]
