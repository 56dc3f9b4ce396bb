"""Throwaway PostgreSQL, Redis and RabbitMQ servers on free loopback ports."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import amqp
import psutil
import psycopg
import pytest
import redis

from jobs.background import celery_app
from jobs.messaging.broker import Queue
from jobs.model.job import Tier
from tests.support.waiting import eventually

# These ports lie below Linux's default ephemeral range, so no outgoing connection takes one before
# it is used. Each test process starts at its own offset, so that parallel tests seldom try the same
# port.
PORTS = (10_000 + number % 22_000 for number in itertools.count(os.getpid() * 997))


def free_port():
    while True:
        port = next(PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def program(name):
    # Debian keeps PostgreSQL's programs off PATH. Its RabbitMQ programs on PATH are wrappers for
    # the system-wide server, so the real ones are searched first.
    folders = ["/usr/lib/rabbitmq/bin", os.environ["PATH"], "/usr/sbin"]
    folders += [*sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    return missing(name)


def missing(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    stop_signal = signal.SIGTERM
    user = env = None

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="headrace-test-"))
        self.process = None

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._as_user(self.command()), stdout=log, stderr=log, cwd=self.folder, env=self.env
            )
        eventually(self._is_up)

    def _as_user(self, command):
        # Popen's `user` needs a full fork, which Linux refuses to a process with huge mappings.
        return ["setpriv", "--reuid", self.user, *command] if self.user else command

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def kill(self):
        """Kill the server and all its children at once, as a loss of power would."""
        main = psutil.Process(self.process.pid)
        main.suspend()  # A suspended server cannot start another child.
        family = [main, *main.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        eventually(lambda: all(map(has_ended, family)))

    def revive(self):
        """Start the server if it has ended, and return whether it answers."""
        if self.process.poll() is not None:
            self.start()
        return self._answers()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return self._answers()

    def _answers(self):
        try:
            self.ping()
        except (psycopg.OperationalError, redis.ConnectionError, OSError, amqp.AMQPError):
            return False
        return True


class PostgreSQL(Server):
    stop_signal = signal.SIGINT  # This is PostgreSQL's fast shutdown, which disconnects clients.
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.

    def __init__(self, disk=None, primary=None):
        """Make a new server, or a standby of `primary`. Its tables go on `disk`, if one is given.

        The write-ahead log never does, because PostgreSQL stops if it cannot write that.
        """
        self._program = program("postgres")
        super().__init__()
        self.disk = disk
        self._data, self._wal = (disk.path if disk else self.folder) / "data", self.folder / "wal"
        self._names = (f"test{number}" for number in itertools.count())
        if self.user:
            shutil.chown(self.folder, self.user)
        if primary:
            self.copy_from(primary)
        else:
            self._create_data("initdb", "-U", "headrace", "-A", "trust", "-E", "UTF8")

    def copy_from(self, primary):
        """Replace this stopped server's data, so that it starts as a standby of `primary`."""
        for folder in (self._data, self._wal):
            shutil.rmtree(folder, ignore_errors=True)
        options = "--write-recovery-conf", "--checkpoint=fast", "--no-manifest"
        self._create_data("pg_basebackup", "-d", primary.url(), *options)

    def command(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self._program, "-D", self._data, "-F", *address]

    def execute(self, statement):
        """Run a statement on a connection of its own, and return its first row, if any."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone() if cursor.description else None

    def configure(self, **settings):
        for name, value in settings.items():
            self.execute(f"ALTER SYSTEM SET {name} = '{value}'")
        self.execute("SELECT pg_reload_conf()")

    def url(self, name="postgres"):
        return f"postgresql://headrace@127.0.0.1:{self.port}/{name}"

    def ping(self):
        psycopg.connect(self.url()).close()

    def new_database(self, template="template1"):
        name = next(self._names)
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def create_tablespace(self, name, disk):
        (folder := disk.path / "tablespace").mkdir()
        if self.user:
            shutil.chown(folder, self.user)
        self.execute(f"CREATE TABLESPACE {name} LOCATION '{folder}'")

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _create_data(self, name, *options):
        command = [program(name), "-D", self._data, "--waldir", self._wal, "--no-sync", *options]
        done = subprocess.run(self._as_user(command), cwd=self.folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


class Redis(Server):
    def __init__(self):
        self._program = program("redis-server")
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"

    def command(self):
        return [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def ping(self):
        with redis.Redis.from_url(self.url) as client:
            client.ping()

    def flush(self):
        with redis.Redis.from_url(self.url) as client:
            client.flushall()


class RabbitMQ(Server):
    """A RabbitMQ node with its own data, ports and Erlang port mapper (epmd)."""

    def __init__(self):
        self._program, self._mapper_program = program("rabbitmq-server"), program("epmd")
        super().__init__()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}"
        (self.folder / "plugins").write_text("[].")
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": self.folder,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none "
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_CONFIG_FILE": self.folder / "none",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
        }

    def __enter__(self):
        self._mapper = subprocess.Popen([self._mapper_program], env=self.env)
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._mapper.kill()
        self._mapper.wait()

    stop = Server.kill  # A kill is seconds faster than a clean stop, and is a harder test.

    def command(self):
        return [self._program]

    def ping(self):
        with amqp.Connection(f"127.0.0.1:{self.port}"):
            pass

    def flush(self, models=("tiny", "gpt-4o-mini", "other")):
        """Delete the queues that tests use. They are named here because AMQP cannot list queues."""
        queues = [Queue(model, tier).name for model in models for tier in Tier]
        with amqp.Connection(f"127.0.0.1:{self.port}") as connection:
            channel = connection.channel()
            for name in (*queues, celery_app.QUEUE):
                channel.queue_delete(name)


BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}
