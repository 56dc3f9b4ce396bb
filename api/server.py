"""Runs the app under uvicorn until shutdown."""

import asyncio
import socket
import threading

import uvicorn
from fastapi import FastAPI


def serve(app: FastAPI, listener: socket.socket, stopping: threading.Event) -> None:
    class StoppableServer(uvicorn.Server):
        async def main_loop(self) -> None:
            """Wake once a second until shutdown.

            uvicorn's own loop wakes ten times a second, and each wake-up stalls an engine that
            runs on the same cores.
            """
            while not stopping.is_set():
                await self.on_tick(0)  # This call refreshes the Date header.
                await asyncio.to_thread(stopping.wait, 1)

    config = uvicorn.Config(
        app,
        http="h11",  # The other parser, httptools, would buffer headers of any size.
        log_config=None,
        access_log=False,
        # Clients and proxies close an idle connection sooner, so they never reuse a closed one.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=10,
    )
    StoppableServer(config).run([listener])
