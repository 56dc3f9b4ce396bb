"""Opens listening sockets. Commands do this early, so that a port in use is reported at once."""

import socket

from jobs.model.errors import ConfigurationError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ConfigurationError(
            f"Cannot listen on {host}:{port}: {reason}; choose another host or port"
        ) from error
    # Connections inherit TCP_NODELAY. Without it, a response's body can lag its headers by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def listen_on_file(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener
