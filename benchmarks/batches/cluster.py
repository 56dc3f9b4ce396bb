"""`api`, `tasks` and a no-op worker as processes, on a database of their own."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg

from benchmarks.batches.no_op import MODEL
from benchmarks.service import connect, free_port


@dataclass(frozen=True)
class Cluster:
    client: httpx.Client
    processes: dict[str, subprocess.Popen[bytes]]

    def peak_mib(self) -> dict[str, int]:
        pids = {name: process.pid for name, process in self.processes.items()}
        return {name: _peak_mib(pid) for name, pid in (pids | {"client": os.getpid()}).items()}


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
def running(server_url: str, broker_url: str) -> Iterator[Cluster]:
    port, processes = free_port(), {}
    with contextlib.ExitStack() as stack:
        env = os.environ | {
            "HEADRACE_DATABASE_URL": stack.enter_context(scratch_database(server_url)),
            "HEADRACE_BROKER_URL": broker_url,
            "HEADRACE_WEBHOOK_ALLOW": "127.0.0.1",
        }
        python = [sys.executable, "-m"]
        subprocess.run([*python, "headrace", "migrate"], env=env, check=True, stdout=sys.stderr)
        for name, command in {
            "api": ["headrace", "api", "--port", str(port), "--model", MODEL],
            "tasks": ["headrace", "tasks"],
            "worker": ["benchmarks.batches.no_op"],
        }.items():
            processes[name] = stack.enter_context(subprocess.Popen([*python, *command], env=env))
            stack.callback(processes[name].terminate)
        yield Cluster(stack.enter_context(connect(port, processes["api"])), processes)


def _peak_mib(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) // 1024
