"""Protects against SSRF: webhooks and image URLs may reach only public or allowed addresses."""

import re
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx

from jobs.model.errors import ConfigurationError, Refusal

Address = IPv4Address | IPv6Address
Resolver = Callable[[str], list[str]]

MAX_URL_LENGTH = 2048
HOST = re.compile(r"[\w.:-]{1,253}")
NAT64 = IPv6Network("64:ff9b::/96")
GLOBAL_UNICAST = IPv6Network("2000::/3")
# These ranges are not public, but `is_global` says that they are in some versions of Python.
RESERVED_RANGES = (IPv4Network("192.0.0.0/24"), IPv6Network("2001::/23"), IPv6Network("2002::/16"))


def resolve(host: str, flags: int = 0) -> list[str]:
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM, flags=flags)
    return [str(address[0]) for *_, address in found]


class AddressGuard:
    def __init__(
        self,
        allowed: Sequence[str] = (),
        resolver: Resolver = resolve,
        option: str = "--webhook-allow",
    ) -> None:
        """`option` is the one that gives the `allowed` ranges, for messages to name."""
        try:
            ranges = [part.strip() for text in allowed for part in text.split(",")]
            self._allowed = [ip_network(text, strict=False) for text in ranges if text]
        except ValueError as error:
            raise ConfigurationError(
                f"{option} takes an address or a range such as 10.0.0.0/8: {error}"
            ) from None
        self._resolver, self._option = resolver, option

    def check_url(self, text: str, param: str) -> None:
        """Refuse a URL that is invalid, or whose host is a forbidden IP address or localhost name.

        Other host names are resolved and checked at each delivery.
        """
        host = _host_of(text, param)
        if host.removesuffix(".").rpartition(".")[2] == "localhost":
            self._keep_permitted(["127.0.0.1", "::1"], param)
        try:
            # `getaddrinfo` also recognises unusual spellings of an address, such as 0x7f.1.
            literals = resolve(host, socket.AI_NUMERICHOST)
        except OSError:
            return
        self._keep_permitted(literals, param)

    def addresses_for(self, host: str) -> list[str]:
        """Resolve the host, and return its permitted addresses.

        The caller must connect to a returned address, not to the host name. Otherwise a second
        lookup could give a forbidden address.
        """
        return self._keep_permitted(self._resolver(host), "url")

    def permits(self, text: str) -> bool:
        address = _unwrap_ipv4(ip_address(text))
        return _is_public(address) or any(address in network for network in self._allowed)

    def _keep_permitted(self, addresses: list[str], param: str) -> list[str]:
        if permitted := list(filter(self.permits, addresses)):
            return permitted
        raise Refusal(
            f"{param} leads to a private, loopback or link-local address. "
            f"The operator can allow it with {self._option} CIDR.",
            code="webhook_url_not_allowed",
            param=param,
        )


def _host_of(text: str, param: str) -> str:
    try:
        url = httpx.URL(text)
        is_valid = url.scheme in ("http", "https") and 0 < (url.port or 1) < 2**16
        is_valid &= HOST.fullmatch(url.host) is not None
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid or len(text) > MAX_URL_LENGTH:
        message = f"{param} should be an http or https URL of up to {MAX_URL_LENGTH:,} characters."
        raise Refusal(message, code="invalid_value", param=param)
    return url.raw_host.decode()


def _unwrap_ipv4(address: Address) -> Address:
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address) and address not in GLOBAL_UNICAST:
        return False
    return (
        address.is_global
        and not address.is_multicast
        and not any(address in n for n in RESERVED_RANGES)
    )
