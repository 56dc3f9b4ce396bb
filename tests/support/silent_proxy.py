"""A TCP proxy on loopback that can go silent: it accepts packets, and forwards none."""

import contextlib
import socket
import threading


class SilentProxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._ends = [self._listener]
        self._silenced = threading.Event()
        self.port = self._listener.getsockname()[1]

    def silence(self):
        self._silenced.set()

    def recover(self):
        """Forward new connections. Those that were silenced stay so, as behind a firewall."""
        self._silenced = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for end in self._ends:
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                self._ends += [near, far]
                for ends in (near, far), (far, near):
                    arguments = (*ends, self._silenced)
                    threading.Thread(target=_copy, args=arguments, daemon=True).start()


def _copy(source, sink, silenced):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            if not silenced.is_set():
                sink.sendall(data)
        if not silenced.is_set():
            sink.shutdown(socket.SHUT_RDWR)
