"""Parses `--model NAME=URL[#REMOTE]`, and the `--upstream-key` that goes with it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from gpu_worker.runtime.model_source import ModelSource
from jobs.model.errors import ConfigurationError
from jobs.model.weights import MAX_NAME_BYTES, is_valid_name

NAME_AND_URL = re.compile(r"(?:(?P<name>[^=]*)=)??\s*(?P<url>https?://.*)", re.I | re.S)
EXAMPLE = "such as big=http://gpu1:8000/v1"


@dataclass(frozen=True)
class UpstreamSource:
    # Jobs ask for the model by this name.
    name: str
    # Routes such as `/models` are appended to this URL.
    url: str
    # This is the model's name on the server, if the operator gave one.
    remote: str | None = None

    @classmethod
    def of(cls, name: str, text: str) -> Self:
        # No message repeats the URL, because a faulty one may hold a password.
        if not is_valid_name(name):
            raise ConfigurationError(
                f"A URL in --model needs a NAME of at most {MAX_NAME_BYTES} bytes, {EXAMPLE}"
            )
        try:
            url = urlsplit(text)
            # Reading the port and encoding the host each raise ValueError for a faulty one.
            is_valid = url.port != 0 and (url.hostname or "").encode("idna")
        except ValueError:
            is_valid = False
        if not is_valid or not text.isprintable() or " " in url.netloc:
            raise ConfigurationError(f"The model {name} needs a valid URL, {EXAMPLE}")
        if "@" in url.netloc or url.query:
            raise ConfigurationError(
                f"The URL of the model {name} cannot have a password or a query; "
                "give the server's key with --upstream-key"
            )
        path = url.path.rstrip("/") or "/v1"
        return cls(name, f"{url.scheme}://{url.netloc}{path}", url.fragment or None)


@dataclass(frozen=True, kw_only=True)
class UpstreamConfig:
    key: str | None = field(default=None, repr=False)
    max_in_flight: int = 1024
    timeout_seconds: float = 600
    # A server that answers none of its requests for this long is tested.
    stall_seconds: float = 120
    default_max_tokens: int | None = None
    reasoning_effort: str | None = None


AnySource = ModelSource | UpstreamSource


def parse_model(text: str) -> AnySource:
    """Parse the value of a `--model` option."""
    if match := NAME_AND_URL.fullmatch(text):
        return UpstreamSource.of((match["name"] or "").strip(), match["url"].strip())
    return ModelSource.parse(text)


def parse_models(texts: Sequence[str]) -> list[AnySource]:
    sources = [parse_model(text) for text in texts]
    if len({source.name for source in sources}) < len(sources):
        raise ConfigurationError("Two --model options have the same name")
    return sources


def keys_by_model(options: Sequence[str], names: Collection[str]) -> dict[str, str | None]:
    """Return the key of each of these models. `KEY` is for all of them, and `NAME=KEY` for one."""
    keys: dict[str | None, str] = {}
    for text in filter(None, map(str.strip, options)):
        name, _, rest = text.partition("=")
        # A bare key may end in `=`. With any other `=` it is refused, because a key with a mistyped
        # NAME would otherwise be sent to every server.
        owner, key = (name, rest) if name in names or rest.strip("=") else (None, text)
        if owner in keys or owner not in (None, *names):
            raise ConfigurationError(
                "Give --upstream-key at most once as KEY, and once for each model as NAME=KEY, "
                f"where NAME is one of: {', '.join(names)}"
            )
        if not (key.isascii() and key.isprintable()):
            raise ConfigurationError("--upstream-key has a character that no API key has")
        keys[owner] = key
    return {name: keys.get(name, keys.get(None)) or None for name in names}
