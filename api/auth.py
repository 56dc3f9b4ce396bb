"""Authenticates a request, and finds its tenant. Until an API key is created, none is needed."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers

from jobs.model.errors import Refusal
from jobs.model.job import DEFAULT_TENANT
from jobs.tenants.keys import Keys


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    is_admin: bool


OWNER = Caller(DEFAULT_TENANT, is_admin=True)


class Authenticator:
    def __init__(
        self, keys: Keys, allowed_hosts: Collection[str] = (), *, is_private: bool = False
    ) -> None:
        """With `is_private`, accept every request as an admin's, without an API key.

        Set `is_private` only for a socket whose users already have full access to the database.
        """
        self._keys = keys
        self._allowed_hosts = {host.lower() for host in allowed_hosts}
        self._is_private = is_private

    def identify(self, secret: str | None, headers: Headers) -> Caller:
        if self._is_private:
            return OWNER
        if not self._keys.any_exists():
            self._refuse_other_sites(headers.get("host", "").lower(), headers.get("origin"))
            return OWNER
        if not secret:
            message = "This service needs an API key, sent as `Authorization: Bearer KEY`."
            raise Refusal(message, code="missing_api_key", status=401)
        key = self._keys.find(secret)
        if key is None or key.revoked_at:
            raise Refusal("The API key is wrong or revoked.", code="invalid_api_key", status=401)
        return Caller(key.tenant, key.is_admin)

    def _refuse_other_sites(self, host: str, origin: str | None) -> None:
        """Protect a service that has no API keys from web pages in the user's browser.

        The Origin check stops another site's page from posting to loopback. The Host check stops
        that page from reading the replies through DNS rebinding.
        """
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name not in self._allowed_hosts and _could_be_public_domain(name):
            raise Refusal(
                "With no API key, this service answers only at an address, localhost, a name "
                "without dots or an --allow-host. Create a key with `headrace keys create`.",
                code="host_not_allowed",
                status=403,
            )
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            message = "With no API key, this service does not answer pages of another origin."
            raise Refusal(message, code="origin_not_allowed", status=403)


def _could_be_public_domain(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(".localhost")
    return False
