"""A server that stops leaves no client waiting."""

import asyncio
import contextlib
import gc
import socket
import sys
import threading
import time
from types import ModuleType

import pytest
from fastapi import FastAPI

from api.server import serve
from headrace.sockets import listen_on_file


@pytest.fixture
def no_garbage_collection():
    """A collection would close a forgotten connection, but an idle process never runs one."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
def test_every_client_that_connects_at_the_shutdown_is_hung_up_on(tmp_path_factory, monkeypatch):
    # uvicorn prefers uvloop wherever that is installed. This one fails if it is used.
    monkeypatch.setitem(sys.modules, "uvloop", ModuleType("uvloop"))
    path, stopping, clients = str(tmp_path_factory.mktemp("s") / "api"), threading.Event(), []

    def connect_on_each_turn_of_the_loop():
        with contextlib.suppress(ConnectionRefusedError, BlockingIOError):
            (client := stack.enter_context(socket.socket(socket.AF_UNIX))).setblocking(False)
            client.connect(path)
            clients.append(client)
            if len(clients) == 10:
                stopping.set()
            time.sleep(0.005)  # The thread that waits for `stopping` needs a turn too.
            asyncio.get_running_loop().call_soon(connect_on_each_turn_of_the_loop)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        connect_on_each_turn_of_the_loop()
        yield

    with contextlib.ExitStack() as stack:
        serve(FastAPI(lifespan=lifespan), listen_on_file(path), stopping)
        assert len(clients) > 10
        for client in clients:
            with contextlib.suppress(ConnectionResetError):
                assert client.recv(1) == b""
