"""Waits for news of a job or a batch, without holding a thread or a database connection."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Query
from fastapi.concurrency import run_in_threadpool

from jobs.messaging.signals import Ended, Signal, SignalBus, Streamed
from jobs.model.batch import Batch
from jobs.model.job import Job

# The `SignalBus` may lose a change notification, so a waiter also polls the database this often.
POLL_SECONDS = 2.0

WaitSeconds = Annotated[float, Query(ge=0, le=60)]
Work = TypeVar("Work", Job, Batch)


class Watcher:
    def __init__(
        self, signals: SignalBus, stopping: threading.Event, poll_seconds: float = POLL_SECONDS
    ) -> None:
        self._stopping = stopping
        self._poll_seconds = poll_seconds
        self._wakers: dict[tuple[type[Signal], str], set[Callable[[], object]]] = {}
        signals.listen(Ended, self._wake)
        signals.listen(Streamed, self._wake)

    async def wait(self, work_id: str, read: Callable[[], Work], seconds: float) -> Work:
        """Return the job or batch once it has ended, `seconds` have passed, or the server stops."""
        async with contextlib.aclosing(self.changes(work_id, seconds=seconds)) as changes:
            async for _ in changes:
                if (work := await run_in_threadpool(read)).status.has_ended:
                    break
        return work

    async def changes(
        self, work_id: str, *, with_deltas: bool = False, seconds: float = math.inf
    ) -> AsyncGenerator[None]:
        """Yield at once, then whenever the job or batch signals its end, and at each poll.

        With `with_deltas`, also yield on new streamed output. Stop after `seconds`, or at shutdown.
        """
        changed, deadline = asyncio.Event(), time.monotonic() + seconds
        waker = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        with contextlib.ExitStack() as stack:
            # Subscribe before the first yield, where the caller reads the current state. Otherwise
            # a change just after that read would go unnoticed until the next poll.
            for kind in (Ended, Streamed) if with_deltas else (Ended,):
                stack.enter_context(self._subscribed((kind, work_id), waker))
            while True:
                changed.clear()
                yield
                if (remaining := deadline - time.monotonic()) <= 0 or self._stopping.is_set():
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(remaining, self._poll_seconds)):
                        await changed.wait()

    @contextlib.contextmanager
    def _subscribed(
        self, key: tuple[type[Signal], str], waker: Callable[[], object]
    ) -> Iterator[None]:
        (wakers := self._wakers.setdefault(key, set())).add(waker)
        try:
            yield
        finally:
            wakers.remove(waker)
            if not wakers:
                del self._wakers[key]

    def _wake(self, signal: Ended | Streamed) -> None:
        for work_id in signal.ids:
            for waker in tuple(self._wakers.get((type(signal), work_id), ())):
                waker()
