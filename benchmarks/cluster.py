"""Runs `headrace api`, `headrace tasks` and workers as processes, on a temporary database."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx
import psycopg

from benchmarks.service import connect, free_port


class Cluster:
    def __init__(
        self, stack: contextlib.ExitStack, database_url: str, broker_url: str, model: str
    ) -> None:
        self.database_url = database_url
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._stack = stack
        self._env = os.environ | {
            "HEADRACE_DATABASE_URL": database_url,
            "HEADRACE_BROKER_URL": broker_url,
            "HEADRACE_WEBHOOK_ALLOW": "127.0.0.1",
        }
        migrate, port = [sys.executable, "-m", "headrace", "migrate"], free_port()
        subprocess.run(migrate, env=self._env, check=True, stdout=sys.stderr)
        self.start("api", "headrace", "api", "--port", str(port), "--model", model)
        self.start("tasks", "headrace", "tasks")
        self.client = stack.enter_context(connect(port, self.processes["api"]))

    def start(self, name: str, module: str, *arguments: str) -> None:
        process = subprocess.Popen([sys.executable, "-m", module, *arguments], env=self._env)
        self.processes[name] = self._stack.enter_context(process)
        self._stack.callback(process.terminate)

    def peak_mib(self) -> dict[str, int]:
        return {name: status_mib(process.pid, "VmHWM") for name, process in self.processes.items()}


@contextlib.contextmanager
def scratch_database(server_url: str) -> Iterator[str]:
    name = f"headrace_benchmark_{secrets.token_hex(4)}"
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
        try:
            yield str(httpx.URL(server_url).copy_with(path=f"/{name}"))
        finally:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextlib.contextmanager
def running(server_url: str, broker_url: str, model: str) -> Iterator[Cluster]:
    with scratch_database(server_url) as url, contextlib.ExitStack() as stack:
        yield Cluster(stack, url, broker_url, model)


def status_mib(pid: int, field: str) -> int:
    """Return a running process's resident memory, VmRSS, or its peak, VmHWM."""
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) // 1024
