"""A webhook receiver on loopback."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.waiting import eventually


@dataclass
class ReceivedRequest:
    path: str
    headers: dict
    body: bytes

    @property
    def event(self):
        return json.loads(self.body)


class Receiver:
    """Records webhook requests, and replies with `status` and `headers`.

    While the event `answering` is clear, each request hangs without a reply.
    """

    def __init__(self, status=204, headers=None, hangs=False, port=0, tls=None):
        self.status, self.headers, self.received = status, headers or {}, []
        self.answering = threading.Event()
        if not hangs:
            self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                length = int(self.headers["content-length"])
                if len(body := self.rfile.read(length)) < length:
                    return  # The sender was killed before it sent the whole body.
                headers = {name.lower(): value for name, value in self.headers.items()}
                receiver.received.append(ReceivedRequest(self.path, headers, body))
                receiver.answering.wait(120)
                with contextlib.suppress(OSError):
                    receiver.answer(self)

            def log_message(self, *_):
                pass

        class BurstServer(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = BurstServer(("127.0.0.1", port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/hook"

    def answer(self, handler):
        handler.send_response(self.status)
        for name, value in self.headers.items():
            handler.send_header(name, value)
        handler.end_headers()

    def wait_for(self, count):
        eventually(lambda: len(self.received) >= count)
        return self.received

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
