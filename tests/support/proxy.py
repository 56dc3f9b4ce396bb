"""A TCP proxy on loopback, which can drop its connections or go silent."""

import contextlib
import math
import socket
import threading
import time


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = set()
        self._stranded = set()
        self._forwarding, self._closed = threading.Event(), threading.Event()
        self._forwarding.set()
        self.port = self._listener.getsockname()[1]
        self.dropped_at = -math.inf

    @contextlib.contextmanager
    def silent(self):
        """Accept connections and acknowledge packets, but forward nothing until the block ends.

        What was held back then arrives late, even if its sender has given up on it.
        """
        self._forwarding.clear()
        try:
            yield
        finally:
            self._forwarding.set()

    def strand(self):
        """Silence the open connections for good, as a firewall might. New ones are forwarded."""
        self._stranded |= self._open

    def drop(self):
        self.dropped_at = time.monotonic()
        for end in self._open.copy():
            _shut(end)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self.drop()
        self._closed.set()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        self._forwarding.wait()
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._open.add(near)
            back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
            back.start()
            self._copy(near, far)
            back.join()
        self._open.discard(near)

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                self._wait_while_silent(source, sink)
                sink.sendall(data)
        self._wait_while_silent(source, sink)
        _shut(source)
        _shut(sink)

    def _wait_while_silent(self, *ends):
        (self._forwarding if self._stranded.isdisjoint(ends) else self._closed).wait()


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
