"""The whole service as real processes for chaos tests. A process that exits is restarted."""

import contextlib
import math
import re
import shutil
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from tests.chaos.database import DatabaseCluster
from tests.support import tiny_model
from tests.support.commands import Command
from tests.support.proxy import Proxy
from tests.support.servers import BROKERS, Redis, free_port
from tests.support.small_disk import small_disk

# "upstream" is the Redis stack with one more worker, whose upstream server is a second Headrace.
STACKS = ("embedded", *BROKERS, "upstream")
KEY = "the-admin-key-of-this-test"
SECRET = "signs the events of this test"
# These messages mean that an injected fault stopped a process from starting. Such an exit does not
# count as a crash.
REFUSED_TO_START = re.compile(r"^headrace: (Cannot use the|The engine ended .* loaded)", re.M)
# These patterns find tracebacks in Headrace's own code. Other tracebacks are no sign of a crash,
# because Celery logs harmless ones when it reconnects.
ROOT = re.escape(str(Path(__file__).parents[2]))
OUR_TRACEBACK = re.compile(f'File "{ROOT}/(api|gpu_worker|headrace|jobs)/')


class SupervisedCommand:
    def __init__(self, name, env, command=None):
        self.name, self.crashes, self.earlier_output = name, [], []
        self._start = partial(Command, command or name, env=env, module="tests.chaos.instrumented")
        self.command = self._start()
        self.doomed = None  # A fault has told this command to end.
        self._listening_since = math.inf

    def has_listened_since(self, moment):
        """Say whether the same HTTP server has been up from `moment` on, spared by every fault."""
        return self.command is not self.doomed and self._listening_since < moment

    def restart_if_ended(self):
        is_starting = self.name in ("api", "serve") and self._listening_since == math.inf
        if is_starting and "Listening on" in self.command.output:
            self._listening_since = time.monotonic()
        if (status := self.command.process.poll()) is not None:
            output = self.command.output
            if OUR_TRACEBACK.search(output) if status <= 0 else not REFUSED_TO_START.search(output):
                self.crashes.append(f"{self.name} ended with {status}: {output[-3000:]}")
            self.earlier_output.append(f"{output}--- ended with {status}\n")
            self._listening_since = math.inf
            ended, self.command = self.command, self._start()
            ended.close()


class Deployment:
    """A running service, connected through TCP `proxies` so that a test can break connections.

    With `disk_bytes`, the database is on a disk of that size. `parts` go to `DatabaseCluster`.
    """

    def __init__(self, stack, settings, disk_bytes=0, **parts):
        self.stack, self.members, self.proxies = stack, [], {}
        self.database = self.broker = None
        self._settings, self._disk_bytes, self._parts = settings, disk_bytes, parts
        self._exits = contextlib.ExitStack()

    def named(self, name):
        return [member for member in self.members if member.name in (name, "serve")]

    @property
    def disk(self):
        return self.database.primary.disk if self.database else self._sqlite_disk

    def has_been_reachable_since(self, moment):
        # A client may take a second to notice that its idle connection has been dropped.
        (proxy,), (api,) = self.proxies["client"], self.named("api")
        return proxy.dropped_at < moment - 1 and api.has_listened_since(moment)

    def save_logs(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, member in enumerate(self.members):
            log = "".join([*member.earlier_output, member.command.output])
            (folder / f"{member.name}-{number}.log").write_text(log)
        database = self.database
        for server in [self.broker, *database.servers, *database.poolers] if database else []:
            shutil.copy(
                server.folder / "log", folder / f"{type(server).__name__}-{server.port}.log"
            )

    def __enter__(self):
        with self._exits as exits:
            folder, port = exits.enter_context(tempfile.TemporaryDirectory()), free_port()
            tiny_model.save_weights(folder)
            tiny_model.save_tokenizer(folder)
            self.port = (proxy := exits.enter_context(Proxy(port))).port
            self.proxies["client"], self.data_dir = [proxy], Path(folder, "data")
            if self.stack == "embedded" and self._disk_bytes:
                self._sqlite_disk = exits.enter_context(small_disk(self._disk_bytes))
                self.data_dir = self._sqlite_disk.path / "data"
            env = self._settings | {
                "HEADRACE_MODEL": f"tiny={folder}",
                "HEADRACE_DTYPE": "float32",
                "HEADRACE_PORT": str(port),
                "HEADRACE_DATA_DIR": str(self.data_dir),
                "HEADRACE_ADMIN_KEY": KEY,
                "HEADRACE_WEBHOOK_SECRET": SECRET,
                "HEADRACE_WEBHOOK_ALLOW": "127.0.0.1",
            }
            names, alone = ["serve"], dict(env)
            if self.stack != "embedded":
                env |= self._start_servers(exits)
                with Command("migrate", env=env) as migration:
                    assert migration.wait() == 0
                names = ["api", "tasks", "tasks", "worker", "worker"]
            exits.callback(lambda: [member.command.close() for member in self.members])
            self.members.extend(SupervisedCommand(name, env) for name in names)
            if self.stack == "upstream":
                self._add_upstream(alone, env)
            exits.enter_context(self._supervising())
            for member in self.named("worker") + self.named("upstream-worker"):
                member.command.wait_for("Serving tiny")
            self._exits = exits.pop_all()
        return self

    def __exit__(self, failure, *_):
        for member in self.members if failure else ():
            print(
                f"--- {member.name}", *member.crashes[:2], member.command.output[-3000:], sep="\n"
            )
        self._exits.close()

    def _add_upstream(self, server_env, cluster_env):
        port = str(free_port())
        model = {"HEADRACE_MODEL": f"tiny=http://127.0.0.1:{port}/v1", "HEADRACE_UPSTREAM_KEY": KEY}
        self.members += [
            SupervisedCommand("upstream-server", server_env | {"HEADRACE_PORT": port}, "serve"),
            SupervisedCommand("upstream-worker", cluster_env | model, "worker"),
        ]

    def _start_servers(self, exits):
        database = DatabaseCluster(disk_bytes=self._disk_bytes, **self._parts)
        self.database = exits.enter_context(database)
        self.broker = exits.enter_context(BROKERS.get(self.stack, Redis)())
        proxy = exits.enter_context(Proxy(self.broker.port))
        self.proxies |= {"database": database.proxies, "broker": [proxy]}
        broker_url = self.broker.url.replace(str(self.broker.port), str(proxy.port))
        return {"HEADRACE_DATABASE_URL": database.url, "HEADRACE_BROKER_URL": broker_url}

    @contextlib.contextmanager
    def _supervising(self):
        def supervise():
            while not stopping.wait(0.1):
                for member in self.members:
                    member.restart_if_ended()

        stopping = threading.Event()
        (thread := threading.Thread(target=supervise)).start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()
