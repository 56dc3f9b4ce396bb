"""Long polls: wait for something to end without holding a thread or a connection."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import Query
from fastapi.concurrency import run_in_threadpool

from jobs.batches.batch import Batch
from jobs.job import Job
from jobs.signals import Signals, Topic

POLL_SECONDS = 2.0  # in case the signal is lost

Wait = Annotated[float, Query(ge=0, le=60)]
Work = TypeVar("Work", Job, Batch)


class Endings:
    def __init__(self, signals: Signals, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._wakers: dict[str, set[Callable[[], object]]] = {}
        signals.listen(Topic.ENDED, self._wake)

    async def wait(self, work_id: str, read: Callable[[], Work], seconds: float) -> Work:
        """It as it stands once it has ended, the time is up or the server stops."""
        loop, ended, deadline = (
            asyncio.get_running_loop(),
            asyncio.Event(),
            time.monotonic() + seconds,
        )

        def waker() -> None:
            loop.call_soon_threadsafe(ended.set)

        # Registered before the first read, so that an ending cannot slip in between.
        wakers = self._wakers.setdefault(work_id, set())
        wakers.add(waker)
        try:
            while True:
                ended.clear()
                work = await run_in_threadpool(read)
                remaining = deadline - time.monotonic()
                if work.status.has_ended or remaining <= 0 or self._stopping.is_set():
                    return work
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), min(remaining, POLL_SECONDS))
        finally:
            wakers.remove(waker)
            if not wakers:
                del self._wakers[work_id]

    def _wake(self, ended_ids: Sequence[str]) -> None:
        for work_id in ended_ids:
            for waker in tuple(self._wakers.get(work_id, ())):
                waker()
