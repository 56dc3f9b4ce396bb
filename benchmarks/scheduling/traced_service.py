"""A service that logs every engine step, and a loader that inserts a backlog into its database."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from benchmarks.service import connect, free_port
from benchmarks.workload import Body
from jobs.db.bulk import bulk_insert
from jobs.db.database import Database
from jobs.db.tables.jobs import jobs
from jobs.model.bodies.chat import ChatBody
from jobs.model.ids import new_id
from jobs.model.job import Priority
from jobs.model.strict_json import to_json

ENDPOINT = "/v1/chat/completions"
COLUMNS = (
    "id",
    "tenant",
    "model",
    "priority",
    "tier",
    "created_at",
    "place",
    "expires_at",
    "body",
    "tokens",
    "prefix",
    "endpoint",
    "status",
    "attempts",
    "metadata",
)


class TracedStep(NamedTuple):
    """One engine step, as `traced_cli` logs it."""

    ended_at: float
    seconds: float
    computed_tokens: int
    running: int
    first_token_job_ids: list[str]  # These high-priority jobs got their first token in this step.
    # This counts output tokens, plus a job's whole prompt in the step that yields its first token.
    tokens_by_tenant: dict[str, int]


class TracedService:
    def __init__(self, stack: contextlib.ExitStack, options: Sequence[str], **env: str) -> None:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        self._stack, self._options, self._trace = stack, options, folder / "trace"
        url = env.get("HEADRACE_DATABASE_URL", f"sqlite:///{folder}/headrace.db")
        self._env = os.environ | env | {"TRACE": str(self._trace), "HEADRACE_DATABASE_URL": url}
        server = self.start("serve", "--port", str(port))
        self.client = stack.enter_context(connect(port, server))
        self.database = stack.enter_context(contextlib.closing(Database(url)))

    def start(self, *command: str) -> subprocess.Popen[bytes]:
        program = [sys.executable, "-m", "benchmarks.scheduling.traced_cli"]
        arguments = [*program, *command, *self._options, "--grace-seconds", "0"]
        process = self._stack.enter_context(subprocess.Popen(arguments, env=self._env))
        self._stack.callback(process.terminate)
        return process

    def steps(self, start: float = 0, end: float = float("inf")) -> list[TracedStep]:
        *whole, _ = self._trace.read_text().split("\n")
        return [s for line in whole if start <= (s := TracedStep(*json.loads(line))).ended_at < end]

    def jobs(self, *where: sa.ColumnElement[bool]) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        with self.database.read() as connection:
            return connection.execute(sa.select(jobs).where(*where)).all()


@contextlib.contextmanager
def traced_service(*options: str, **env: str) -> Iterator[TracedService]:
    with contextlib.ExitStack() as stack:
        yield TracedService(stack, options, **env)


def unique_bodies(bodies: list[Body]) -> Iterator[Body]:
    """Cycle through the bodies forever, numbering each prompt to defeat the prefix cache."""
    for number, body in enumerate(cycle(bodies)):
        opening, *rest = body["messages"]
        yield body | {"messages": [opening | {"content": f"{number} {opening['content']}"}, *rest]}


def load_backlog(
    database: Database,
    tenant: str,
    priority: Priority,
    bodies: Iterable[Body],
    expires_in: float | None = None,
) -> None:
    """Insert queued jobs into the database, since submitting a backlog over HTTP is too slow."""
    rows = []
    for body in bodies:
        now, estimate = time.time(), ChatBody.read(body).estimate
        lane = tenant, body["model"], priority.value, priority.tier.value
        times = now, now, expires_in and now + expires_in
        rest = to_json(body), *estimate, ENDPOINT, "queued", 0, "{}"
        rows.append((new_id("job_"), *lane, *times, *rest))
    with database.write() as connection:
        bulk_insert(connection, jobs, COLUMNS, rows)
