"""Follows a job to its end, for a caller who may hang up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, NamedTuple, TypeVar

from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from api.dependencies import Service
from jobs.model.errors import Refusal, Unavailable
from jobs.model.job import Job, Json

PAGE = 256

Result = TypeVar("Result")


class JobUpdate(NamedTuple):
    job: Job
    deltas: list[Json]
    is_last: bool = False


async def follow(service: Service, job: Job, *, with_deltas: bool) -> AsyncGenerator[JobUpdate]:
    """It outlasts a database that is away. Raises Refusal if the server stops first."""
    seen = 0

    def read() -> JobUpdate:
        now = service.jobs.get(job.tenant, job.id)  # first: an ended job has all its deltas
        deltas = service.jobs.deltas(job, seen, PAGE) if with_deltas else []
        return JobUpdate(now, deltas, now.status.has_ended and len(deltas) < PAGE)

    watching = service.watcher.changes(job.id, of_deltas=with_deltas)
    async with contextlib.aclosing(watching) as changes:
        async for _ in changes:
            is_behind = True
            while is_behind:
                news = JobUpdate(job, [])
                with contextlib.suppress(Unavailable):
                    news = await run_in_threadpool(read)
                yield news
                if news.is_last:
                    return
                seen, is_behind = seen + len(news.deltas), len(news.deltas) == PAGE
    raise Refusal("The server is stopping.", code="server_stopping", status=503, retry_after=1)


async def unless_hung_up(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Raises ClientDisconnect, once the work has been cancelled."""

    async def hanging_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = working, _ = asyncio.create_task(work), asyncio.create_task(hanging_up())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
