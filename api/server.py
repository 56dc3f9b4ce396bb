"""Serves the app on a socket until told to stop."""

import socket
import threading

import uvicorn
from fastapi import FastAPI

from jobs.errors import ConfigurationError


def listen(host: str, port: int) -> socket.socket:
    """Called before anything slow, so that a busy port is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ConfigurationError(
            f"Cannot listen on {host}:{port}: {reason}; choose another --host or --port"
        ) from error
    # Inherited by each connection. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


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
