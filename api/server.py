"""Serves the app on a socket until told to stop."""

import asyncio
import socket
import threading

import uvicorn
from fastapi import FastAPI


def serve(app: FastAPI, listener: socket.socket, stopping: threading.Event) -> None:
    class Server(uvicorn.Server):
        async def main_loop(self) -> None:
            """uvicorn's own wakes ten times a second, and each time stalls an engine beside it."""
            while not stopping.is_set():
                await self.on_tick(0)  # renews the Date header
                await asyncio.to_thread(stopping.wait, 1)

    config = uvicorn.Config(
        app,
        http="h11",  # httptools would buffer a request's head of any size
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
        timeout_graceful_shutdown=10,
    )
    Server(config).run([listener])
