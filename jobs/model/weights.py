"""A model's name, and the weights behind it. Each engine imports this, so it stays light."""

from typing import NamedTuple

# A model's name is part of its queues' names, which RabbitMQ limits to 255 bytes.
MAX_NAME_BYTES = 200


class ServedWeights(NamedTuple):
    """What a worker serves under a model's name."""

    source: str | None = None  # This is a folder, a repository on the Hub, or a server's URL.
    revision: str | None = None  # Only a repository has one, which is a commit.
    fingerprint: str | None = None  # This is None until the model has been loaded.


def is_valid_name(name: str) -> bool:
    return bool(name) and name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES
