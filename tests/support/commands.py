"""Lists the commands of `headrace`, and runs them as real processes."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.api_client import Client
from tests.support.waiting import eventually

DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # Several engines share the test machine's few cores.
    "PYTHONPATH": str(Path(__file__).with_name("paced_engine")),
    "HEADRACE_DEVICE": "cpu",
    "HEADRACE_GRACE_SECONDS": "0",
}


def commands_under(group, path=()):
    """Yield the full name of each command under a click group, with the command."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


class Command:
    def __init__(self, *arguments, env=None, module="headrace", stdin=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        inherited.pop("TRITON_INTERPRET", None)
        # Without cached bytecode, every command would compile Headrace's source again.
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            stdin=stdin,
            stdout=self._log,
            stderr=self._log,
            env=inherited | DEFAULTS | (env or {}),
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(found)

    def port(self):
        """Wait until the server listens, and return its port."""
        return int(self.wait_for(r"Listening on http://\S+:(\d+)")[1])

    def client(self, key=None):
        """Wait until the server is ready, and return a client for it."""
        client = Client(self.port(), key)
        # Polling slowly leaves the CPU to the server while it loads its model.
        eventually(lambda: client.is_ready() or self.process.poll() is not None, pause=0.2)
        assert self.process.poll() is None, self.output
        return client

    def engines(self):
        """Return the live engine processes, one for each rank, in the order of their ids."""
        children = psutil.Process(self.process.pid).children()
        alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
        engines = (child for child in alive if "--multiprocessing-fork" in child.cmdline())
        return sorted(engines, key=lambda engine: engine.pid)

    def engine(self):
        (engine,) = self.engines()
        return engine

    def wait(self):
        return self.process.wait(timeout=90)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self._log.close()

    def kill_with_engine(self):
        engine = self.engine()
        engine.suspend()  # Otherwise it could exit with its parent, and be gone before the kill.
        self.kill()
        engine.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output, end="")  # pytest shows the log if the test fails.
        self.close()
