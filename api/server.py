"""Runs the app under uvicorn until shutdown."""

import asyncio
import socket
import threading

import uvicorn
from fastapi import FastAPI

from api.lingering import with_lingering


def serve(app: FastAPI, listener: socket.socket, stopping: threading.Event) -> None:
    class StoppableServer(uvicorn.Server):
        async def main_loop(self) -> None:
            """Wait until `stopping` is set, waking only once a second.

            uvicorn's own loop wakes ten times a second, which slows an inference engine that runs
            on the same CPU cores.
            """
            while not stopping.is_set():
                await self.on_tick(0)  # This call refreshes the Date header.
                await asyncio.to_thread(stopping.wait, 1)
            await _stop_accepting(listener)

    config = uvicorn.Config(
        with_lingering(app),
        http="h11",  # The other parser, httptools, would buffer headers of any size.
        loop="asyncio",  # uvicorn would prefer uvloop, which `_stop_accepting` has no effect on.
        log_config=None,
        access_log=False,
        # Most clients and proxies drop an idle connection within 60 seconds. Waiting longer than
        # they do keeps them from sending a request on a connection that the server is closing.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=10,
    )
    StoppableServer(config).run([listener])


async def _stop_accepting(listener: socket.socket) -> None:
    """Let the connections that have just been accepted reach uvicorn, so that it closes them.

    That takes asyncio two turns of its loop. If the server closed in between, their clients would
    get neither an answer nor a hang-up.
    """
    asyncio.get_running_loop().remove_reader(listener)
    for _ in range(3):
        await asyncio.sleep(0)
