"""Serves the app on a socket until told to stop."""

import socket
import threading

import uvicorn
from fastapi import FastAPI


def serve(app: FastAPI, listener: socket.socket, stopping: threading.Event) -> None:
    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            return await super().on_tick(counter) or stopping.is_set()

    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
        timeout_graceful_shutdown=10,
    )
    Server(config).run([listener])
