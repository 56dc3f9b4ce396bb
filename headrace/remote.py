"""The everyday commands, which call a running service."""

import contextlib
import json
import sys
from typing import Annotated

import typer

from gpu_worker.runtime.model_source import ModelSource
from headrace.option_groups import with_option_groups
from headrace.options import Remote
from headrace.printing import show, table
from jobs.model.errors import ConfigurationError, Unavailable
from jobs.model.job import Json, PriorityName

commands = typer.Typer()
queues = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="List, pause and resume queues."
)

WorkId = Annotated[str, typer.Argument(metavar="ID", help="Of a job or a batch.")]
Model = Annotated[str | None, typer.Option(help="Needed if several are served.")]
Waits = Annotated[
    bool, typer.Option("--wait", help="Until it ends. The exit status is 1 unless it completes.")
]
OnePriority = Annotated[
    PriorityName | None, typer.Option(show_default="all three", help="Of the queue.")
]

UNENDED = ("queued", "validating", "in_progress", "finalizing", "cancelling")


@commands.command()
@with_option_groups
def submit(
    prompt: Annotated[str, typer.Argument(help="A user's message, or - for standard input.")],
    remote: Remote,
    model: Model = None,
    priority: Annotated[
        PriorityName | None, typer.Option(show_default="normal", help="Of the job.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Of the answer.")] = None,
    wait: Waits = False,
) -> None:
    """Queue a chat job, and print its id. With --wait, print its answer."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    except UnicodeDecodeError:
        raise ConfigurationError("Standard input is not UTF-8") from None
    body = {"model": name_of(model), "messages": [{"role": "user", "content": text}]}
    request = {"body": body | {"max_tokens": max_tokens}, "priority": priority}
    job = remote.client().post("/v1/jobs", request)
    if wait:
        job = _ended(remote, job["id"])
    show(job, _answer(job) if wait else job["id"], as_json=remote.json)
    raise typer.Exit(wait and job["status"] != "completed")


@commands.command()
@with_option_groups
def status(work_id: WorkId, remote: Remote, wait: Waits = False) -> None:
    """Show a job with its answer, or a batch with its progress."""
    work = _ended(remote, work_id) if wait else remote.client().get(_path(work_id))
    show(work, _summary(work), as_json=remote.json)
    raise typer.Exit(wait and work["status"] != "completed")


@commands.command()
@with_option_groups
def cancel(work_id: WorkId, remote: Remote) -> None:
    """Stop a job or a batch."""
    work = remote.client().post(f"{_path(work_id)}/cancel", {})
    show(work, f"{work['id']} is {work['status']}", as_json=remote.json)


@commands.command()
@with_option_groups
def workers(remote: Remote) -> None:
    """List the live workers. It needs an admin key."""
    found = remote.client().get("/v1/workers")
    columns = ("id", "model", "slots", "running", "kv_use")
    show(found, table(found["data"], columns) or "No worker is alive", as_json=remote.json)


@queues.command("list")
@with_option_groups
def list_queues(remote: Remote) -> None:
    """Show each queue, and the workers that each model needs. It needs an admin key."""
    _show_queues(remote.client().get("/v1/queues"), remote)


@queues.command()
@with_option_groups
def pause(remote: Remote, model: Model = None, priority: OnePriority = None) -> None:
    """Start no more of a queue's jobs. It goes on accepting, and what runs is left to end."""
    choice = {"model": name_of(model), "priority": priority}
    _show_queues(remote.client().post("/v1/queues/pause", choice), remote)


@queues.command()
@with_option_groups
def resume(remote: Remote, model: Model = None, priority: OnePriority = None) -> None:
    """Start a paused queue's jobs again."""
    choice = {"model": name_of(model), "priority": priority}
    _show_queues(remote.client().post("/v1/queues/resume", choice), remote)


def name_of(model: str | None) -> str | None:
    """HEADRACE_MODEL may be set as it is for a worker."""
    return ModelSource.parse(model).name if model else None


def _path(work_id: str) -> str:
    kind, _, rest = work_id.partition("_")
    if kind not in ("job", "batch") or not rest.isalnum():
        raise ConfigurationError(f"{work_id!r} is not the id of a job or a batch")
    return f"/v1/{'jobs' if kind == 'job' else 'batches'}/{work_id}"


def _ended(remote: Remote, work_id: str) -> Json:
    client = remote.client()
    try:
        while (work := client.get(_path(work_id), wait=60))["status"] in UNENDED:
            pass
    except Unavailable as error:
        raise Unavailable(f"{error}. Later, try: headrace status {work_id} --wait") from error
    return work


def _summary(work: Json) -> str:
    line = f"{work['id']} is {work['status']}"
    if work["object"] == "batch":
        counts = "{completed:,} of {total:,} completed, {failed:,} failed"
        return f"{line}: {counts.format(**work['request_counts'])}"
    if work["queue_position"]:
        return f"{line}, number {work['queue_position']} in its queue"
    return f"{line}\n{_answer(work)}" if work["result"] or work["error"] else line


def _answer(job: Json) -> str:
    if not (result := job["result"]):
        return f"{job['status']}: {job['error']['message']}" if job["error"] else str(job["status"])
    with contextlib.suppress(KeyError, TypeError, ValueError):
        (choice,) = result["choices"]
        return "".join(choice["text"] if "text" in choice else choice["message"]["content"])
    return json.dumps(result, ensure_ascii=False)


def _show_queues(found: Json, remote: Remote) -> None:
    of_queues = ("model", "priority", "paused", "depth", "running", "oldest_seconds", "drain_rate")
    of_models = ("model", "workers", "desired_workers", "tokens_per_second")
    text = f"{table(found['data'], of_queues)}\n\n{table(found['models'], of_models)}".strip()
    show(
        found, text or "No model is known yet, or `headrace tasks` has not run", as_json=remote.json
    )
