"""Follows a job's status and streamed output, and cancels a wait if the client disconnects."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, NamedTuple, TypeVar

from anyio import to_thread
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from api.dependencies import Service
from jobs.model.errors import Refusal, Unavailable
from jobs.model.job import Job, Json

Result = TypeVar("Result")


class JobUpdate(NamedTuple):
    job: Job
    deltas: list[Json]
    is_last: bool = False
    is_behind: bool = False  # More deltas may be stored already.


async def job_updates(
    service: Service, job: Job, *, with_deltas: bool
) -> AsyncGenerator[JobUpdate]:
    """Yield the job's latest state and any new deltas (pieces of output) until the job ends.

    Only the last update has the job's result. A database outage only delays the updates. Raise
    Refusal if the server stops first.
    """
    num_deltas_read = 0

    def read() -> JobUpdate:
        if not with_deltas:
            latest = service.jobs.get(job.tenant, job.id)
            return JobUpdate(latest, [], is_last=latest.status.has_ended)
        # The job is read before the deltas: if it has ended, all its deltas are already stored.
        latest = service.jobs.get_without_result(job.tenant, job.id)
        deltas, is_behind = service.jobs.deltas(job, num_deltas_read)
        if is_behind or not latest.status.has_ended:
            return JobUpdate(latest, deltas, is_behind=is_behind)
        return JobUpdate(service.jobs.get(job.tenant, job.id), deltas, is_last=True)

    watching = service.watcher.changes(job.id, with_deltas=with_deltas)
    async with contextlib.aclosing(watching) as changes:
        async for _ in changes:
            is_behind = True
            while is_behind:
                try:
                    # A caller's timeout must not have to wait for a read that hangs.
                    update = await to_thread.run_sync(read, abandon_on_cancel=True)
                except Unavailable:
                    break
                yield update
                if update.is_last:
                    return
                num_deltas_read += len(update.deltas)
                is_behind = update.is_behind
    raise Refusal("The server is stopping.", code="server_stopping", status=503, retry_after=1)


async def cancel_on_disconnect(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Await `work`. If the client disconnects first, cancel `work` and raise ClientDisconnect."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    tasks = working, asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
