"""Throwaway brokers that serve TLS or sit behind Redis Sentinel, and their certificates."""

import contextlib
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import redis

from tests.support.servers import RabbitMQ, Redis, free_port, program
from tests.support.waiting import eventually

MASTER_NAME = "main"
DATA_PASSWORD, SENTINEL_PASSWORD = "data-secret", "sentinel-secret"


class Certificate(NamedTuple):
    file: Path
    key: Path
    authority: Path


def new_certificate(folder, name, names="IP:127.0.0.1,DNS:localhost", signer=None):
    """Create a certificate for `names`, which is self-signed unless there is a `signer`."""
    file, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = [program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-out", file]
    command += ["-keyout", key, "-addext", f"subjectAltName={names}"]
    if signer:
        command += ["-CA", signer.file, "-CAkey", signer.key]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    else:
        command += ["-addext", "keyUsage=critical,digitalSignature,keyCertSign"]
    subprocess.run(command, check=True, capture_output=True)
    return Certificate(file, key, signer.file if signer else file)


class SecureRedis(Redis):
    """A Redis server with a password. With a certificate, it speaks only TLS."""

    password = DATA_PASSWORD

    def __init__(self, certificate=None, *settings, verifies_clients=False):
        super().__init__()
        self.certificate = certificate
        self.url = f"redis{'s' if certificate else ''}://:{self.password}@127.0.0.1:{self.port}"
        lines = ["bind 127.0.0.1", 'save ""', f"requirepass {self.password}"]
        if certificate:
            lines += ["port 0", f"tls-port {self.port}", "tls-replication yes"]
            lines += [f"tls-cert-file {certificate.file}", f"tls-key-file {certificate.key}"]
            lines += [f"tls-ca-cert-file {certificate.authority}"]
            lines += [f"tls-auth-clients {'yes' if verifies_clients else 'no'}"]
        else:
            lines += [f"port {self.port}"]
        (self.folder / "redis.conf").write_text("\n".join([*lines, *settings]))

    def command(self):
        return [self._program, self.folder / "redis.conf"]

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def call(self, *command):
        tls = {"ssl": True, "ssl_ca_certs": self.certificate.authority} if self.certificate else {}
        options = {"password": self.password, "decode_responses": True, "protocol": 2}
        with redis.Redis("127.0.0.1", self.port, **options, **tls) as client:
            return client.execute_command(*command)


class Sentinel(SecureRedis):
    password = SENTINEL_PASSWORD

    def __init__(self, certificate, master):
        super().__init__(
            certificate,
            f"sentinel monitor {MASTER_NAME} 127.0.0.1 {master.port} 1",
            f"sentinel auth-pass {MASTER_NAME} {DATA_PASSWORD}",
            f"sentinel down-after-milliseconds {MASTER_NAME} 2000",
            f"sentinel failover-timeout {MASTER_NAME} 5000",
        )

    def command(self):
        return [*super().command(), "--sentinel"]


class SentinelGroup(contextlib.ExitStack):
    """A master, its replica and a sentinel. The URL first names a sentinel that is down."""

    def __init__(self, certificate=None):
        super().__init__()
        self._certificate = certificate

    def __enter__(self):
        certificate = self._certificate
        shared = f"masterauth {DATA_PASSWORD}", "repl-diskless-sync-delay 0"
        self.master = self.enter_context(SecureRedis(certificate, *shared))
        follow = f"replicaof 127.0.0.1 {self.master.port}"
        self.replica = self.enter_context(SecureRedis(certificate, *shared, follow))
        eventually(lambda: self.replica.call("ROLE")[3] == "connected")
        self.sentinel = self.enter_context(Sentinel(certificate, self.master))
        scheme, trust = "sentinel", ""
        if certificate:
            scheme, trust = "sentinels", f"&ssl_ca_certs={certificate.authority}"
        self.url = (
            f"{scheme}://:{DATA_PASSWORD}@127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}/3"
            f"?master_name={MASTER_NAME}&sentinel_password={SENTINEL_PASSWORD}{trust}"
        )
        return self

    def start_failover(self):
        def has_started():
            # The sentinel refuses until it has heard from the replica.
            with contextlib.suppress(redis.ResponseError):
                return self.sentinel.call("SENTINEL", "FAILOVER", MASTER_NAME)

        eventually(has_started)

    def await_promotion(self):
        question = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", MASTER_NAME
        eventually(lambda: int(self.sentinel.call(*question)[1]) == self.replica.port)


class SecureRabbitMQ(RabbitMQ):
    """A RabbitMQ node that speaks TLS on a second port."""

    def __init__(self, certificate, verifies_clients=False):
        super().__init__()
        self._tls_port = free_port()
        self.url = f"amqps://guest:guest@127.0.0.1:{self._tls_port}"
        config = self.folder / "rabbitmq.conf"
        config.write_text(
            f"listeners.ssl.1 = 127.0.0.1:{self._tls_port}\n"
            f"ssl_options.certfile = {certificate.file}\n"
            f"ssl_options.keyfile = {certificate.key}\n"
            f"ssl_options.cacertfile = {certificate.authority}\n"
            f"ssl_options.verify = verify_{'peer' if verifies_clients else 'none'}\n"
            f"ssl_options.fail_if_no_peer_cert = {str(verifies_clients).lower()}\n"
        )
        self.env["RABBITMQ_CONFIG_FILE"] = config

    def ping(self):
        super().ping()
        socket.create_connection(("127.0.0.1", self._tls_port)).close()
