"""Turns `--broker-url` into kombu's connection parameters, with TLS verified by default."""

import os
import re
import ssl
from typing import Any

from kombu.utils.url import parse_url

from jobs.messaging.sentinel import Sentinels, SentinelTransport
from jobs.model.errors import ConfigurationError

Parameters = dict[str, Any]

TLS_SCHEMES = {"rediss": "redis", "amqps": "amqp", "sentinels": "sentinel"}
SCHEMES = ("memory", *TLS_SCHEMES, *TLS_SCHEMES.values())
# A URL's parts are its scheme and credentials, its hosts, and its path and query.
URL_PARTS = re.compile(r"(\w+://(?:[^/?#]*@)?)([^/?#]*)(.*)", re.DOTALL)
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
AMQP_TLS_OPTIONS = {*TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname", "ssl_ciphers"}
SENTINEL_OPTIONS = {"master_name", "sentinel_username", "sentinel_password"}
KOMBU_OPTIONS = {
    "transport",
    "hostname",
    "port",
    "userid",
    "password",
    "virtual_host",
    "ssl",
    "heartbeat",
    "login_method",
    "insist",
    "credential_provider",
}
SENTINEL_PORT = 26379


def parse_broker_url(url: str) -> dict[str, Parameters]:
    """Map the name of each server in the URL, which is safe to log, to its parameters."""
    servers = [server for part in re.split(r";(?=\w+://)", url) for server in _parse(part)]
    schemes = {server["transport"] for server in servers}
    if len(schemes) > 1:
        raise ConfigurationError("The servers in --broker-url must all have the same scheme")
    if schemes <= {"sentinel", "sentinels"}:
        return {_name(servers): _through_sentinels(servers)}
    return {_name([server]): _direct(server) for server in servers}


def _parse(url: str) -> list[Parameters]:
    if url.partition("://")[0] not in SCHEMES or not (parts := URL_PARTS.fullmatch(url)):
        raise ConfigurationError(
            "--broker-url must be redis://…, sentinel://…, amqp://… or memory://"
        )
    start, hosts, end = parts.groups()
    try:
        return [parse_url(start + (host or "localhost") + end) for host in re.split("[,;]", hosts)]
    except KeyError:
        raise ConfigurationError("ssl_cert_reqs in --broker-url must be required or none") from None
    except (TypeError, ValueError):
        raise ConfigurationError("--broker-url is not a URL") from None


def _name(servers: list[Parameters]) -> str:
    hosts = (":".join(str(s[key]) for key in ("hostname", "port") if s[key]) for s in servers)
    return f"{servers[0]['transport']}://{','.join(hosts)}"


def _direct(server: Parameters) -> Parameters:
    _reject_unknown(server, KOMBU_OPTIONS)
    transport = TLS_SCHEMES.get(server["transport"], server["transport"])
    if (tls := _tls_options(server)) and transport == "amqp":
        tls = _for_amqp(tls, server["hostname"])
    return server | {"transport": transport, "ssl": tls}


def _through_sentinels(servers: list[Parameters]) -> Parameters:
    """Return the parameters of the master. Any of the sentinels' URLs may give each of them."""
    master = {key: value for server in servers for key, value in server.items() if value}
    _reject_unknown(master, KOMBU_OPTIONS | SENTINEL_OPTIONS)
    if "master_name" not in master:
        raise ConfigurationError("--broker-url needs ?master_name=NAME to use Redis Sentinel")
    tls = _tls_options(master)
    sentinels = Sentinels(
        [(server["hostname"], server["port"] or SENTINEL_PORT) for server in servers],
        username=master.pop("sentinel_username", None),
        password=master.pop("sentinel_password", None),
        tls=tls,
    )
    options = {"sentinels": sentinels, "master_name": master.pop("master_name")}
    return master | {"transport": SentinelTransport, "ssl": tls, "transport_options": options}


def _tls_options(server: Parameters) -> Parameters:
    """Return redis-py's TLS options, or none for a connection in plain text.

    The defaults are spelled out, because kombu's own are to verify nothing.
    """
    given = server.get("ssl")
    if not given and server["transport"] not in TLS_SCHEMES:
        return {}
    options: Parameters = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    options |= given if isinstance(given, dict) else {}
    for name in TLS_FILES:
        if name in options and not os.access(options[name], os.R_OK):
            raise ConfigurationError(f"Cannot read {options[name]} ({name} in --broker-url)")
    if options["ssl_cert_reqs"] == ssl.CERT_NONE:
        options["ssl_check_hostname"] = False
    return options


def _reject_unknown(given: Parameters, known: set[str]) -> None:
    if unknown := given.keys() - known:
        raise ConfigurationError(f"--broker-url has an unknown option: {min(unknown)}")


def _for_amqp(tls: Parameters, host: str) -> Parameters:
    _reject_unknown(tls, AMQP_TLS_OPTIONS)
    options = {name.removeprefix("ssl_"): value for name, value in tls.items()}
    # py-amqp checks the certificate's name only if it is given the name to expect.
    if options.pop("check_hostname"):
        options["server_hostname"] = host
    return options
