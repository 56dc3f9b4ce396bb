"""kombu's broker in memory, made to wait for a task instead of polling for one."""

from typing import Any

from kombu.transport import memory

WAIT_SECONDS = 1.0


class WaitingChannel(memory.Channel):  # type: ignore[misc]
    def _get(self, queue: str, timeout: float | None = None) -> Any:
        return self._queue_for(queue).get(timeout=WAIT_SECONDS)


class Transport(memory.Transport):  # type: ignore[misc]
    """For a consumer of one queue."""

    Channel = WaitingChannel
    polling_interval = 0.001
