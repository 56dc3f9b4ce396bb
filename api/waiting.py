"""Long polls: wait for something to end without holding a thread or a connection."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from fastapi.concurrency import run_in_threadpool

from jobs.job import Job
from jobs.signals import Signals, Topic

POLL_SECONDS = 2.0  # in case the signal is lost


class Endings:
    def __init__(self, signals: Signals, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._wakers: dict[str, set[Callable[[], object]]] = {}
        signals.listen(Topic.ENDED, self._wake)

    async def wait(self, job_id: str, read: Callable[[], Job], seconds: float) -> Job:
        """The job once it has ended, or as it stands when the time is up or the server stops."""
        loop, ended, deadline = (
            asyncio.get_running_loop(),
            asyncio.Event(),
            time.monotonic() + seconds,
        )

        def waker() -> None:
            loop.call_soon_threadsafe(ended.set)

        # Registered before the first read, so that an ending cannot slip in between.
        wakers = self._wakers.setdefault(job_id, set())
        wakers.add(waker)
        try:
            while True:
                ended.clear()
                job = await run_in_threadpool(read)
                remaining = deadline - time.monotonic()
                if job.status.has_ended or remaining <= 0 or self._stopping.is_set():
                    return job
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), min(remaining, POLL_SECONDS))
        finally:
            wakers.remove(waker)
            if not wakers:
                del self._wakers[job_id]

    def _wake(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            for waker in tuple(self._wakers.get(job_id, ())):
                waker()
