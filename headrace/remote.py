"""The commands that call a running service, except those under `models` and `queues`."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

import typer

from gpu_worker.runtime.model_source import ModelSource
from headrace.console import (
    format_counts,
    format_problems,
    format_table,
    format_weights,
    num_cut_off,
    print_result,
)
from headrace.option_groups import with_option_groups
from jobs.model.batch import BatchStatus
from jobs.model.errors import ConfigurationError, Unavailable
from jobs.model.job import Json, PriorityName

if TYPE_CHECKING:
    from headrace.client import ServiceClient

commands = typer.Typer()

WorkId = Annotated[str, typer.Argument(metavar="ID", help="The id of a job or a batch.")]
ModelOption = Annotated[str | None, typer.Option(help="The model. Needed if several are served.")]
WaitFlag = Annotated[
    bool, typer.Option("--wait", help="Wait for the end. The exit status is 1 unless it completes.")
]

PAGE_SIZE = 100
UNFINISHED_STATUSES = ("queued", "validating", "in_progress", "finalizing", "cancelling")


@dataclass(frozen=True)
class RemoteOptions:
    title: ClassVar[str] = "Service"

    url: Annotated[str, typer.Option(help="The service's URL.")] = "http://localhost:8000"
    api_key: Annotated[str | None, typer.Option(help="The API key to send to --url.")] = None
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False

    def client(self) -> "ServiceClient":
        from headrace.client import ServiceClient

        return ServiceClient(self.url, self.api_key)


@commands.command()
@with_option_groups
def submit(
    prompt: Annotated[str, typer.Argument(help="A user's message, or - for standard input.")],
    remote: RemoteOptions,
    model: ModelOption = None,
    priority: Annotated[
        PriorityName | None, typer.Option(show_default="normal", help="The priority of the job.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens to generate.")
    ] = None,
    wait: WaitFlag = False,
) -> None:
    """Queue a chat job, and print its id. With --wait, print its answer.

    \b
    Example:
      headrace submit 'Name three rivers.' --wait
    """
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    except UnicodeDecodeError:
        raise ConfigurationError("Standard input is not UTF-8") from None
    body = {"model": model_name(model), "messages": [{"role": "user", "content": text}]}
    request = {"body": body | {"max_tokens": max_tokens}, "priority": priority}
    job = remote.client().post("/v1/jobs", request)
    if wait:
        job = _wait_for_end(remote, job["id"])
    print_result(job, _answer_text(job) if wait else job["id"], as_json=remote.json)
    raise typer.Exit(wait and job["status"] != "completed")


@commands.command()
@with_option_groups
def status(work_id: WorkId, remote: RemoteOptions, wait: WaitFlag = False) -> None:
    """Show a job with its answer, or a batch with its progress, cut-off answers and failures.

    \b
    Example:
      headrace status BATCH_ID --wait
    """
    work = _wait_for_end(remote, work_id) if wait else remote.client().get(_api_path(work_id))
    print_result(work, _summary(work), as_json=remote.json)
    raise typer.Exit(wait and work["status"] != "completed")


@commands.command()
@with_option_groups
def cancel(work_id: WorkId, remote: RemoteOptions) -> None:
    """Stop a job or a batch.

    \b
    Example:
      headrace cancel JOB_ID
    """
    work = remote.client().post(f"{_api_path(work_id)}/cancel", {})
    print_result(work, f"{work['id']} is {work['status']}", as_json=remote.json)


@commands.command()
@with_option_groups
def move(
    batch_id: Annotated[str, typer.Argument(metavar="BATCH_ID", help="The id of a batch.")],
    model: Annotated[str, typer.Argument(help="The model that should run its waiting lines.")],
    remote: RemoteOptions,
    unpin: Annotated[bool, typer.Option("--unpin", help="Also unpin it from its weights.")] = False,
) -> None:
    """Move a batch's waiting lines to another model.

    \b
    Example:
      headrace move BATCH_ID chat-v2
    """
    if not batch_id.startswith("batch_"):
        raise ConfigurationError(f"{batch_id!r} is not the id of a batch")
    changes = {"model": model, "pin_weights": False if unpin else None}
    batch = remote.client().post(_api_path(batch_id), changes)
    text = f"The waiting lines now go to {batch['model']}.\n{_summary(batch)}"
    print_result(batch, text, as_json=remote.json)


@commands.command()
@with_option_groups
def batches(
    remote: RemoteOptions,
    status: Annotated[BatchStatus | None, typer.Option(help="Only batches in this status.")] = None,
    last: Annotated[int, typer.Option(min=1, help="The most batches to list.")] = 20,
) -> None:
    """List batches, newest first, with their progress and why they wait.

    \b
    Example:
      headrace batches --status in_progress
    """
    client, wanted = remote.client(), {"status": status.value} if status else {}
    listing = client.get("/v1/batches", limit=min(last, PAGE_SIZE), **wanted)
    while listing["has_more"] and (left := last - len(listing["data"])):
        page = client.get(
            "/v1/batches", limit=min(left, PAGE_SIZE), after=listing["last_id"], **wanted
        )
        listing = page | {"data": listing["data"] + page["data"], "first_id": listing["first_id"]}
    rows = [
        with_reason(batch)
        | {
            "lines": format_counts(batch),
            "weights": len({each["fingerprint"] for each in batch["fingerprints"]}),
        }
        for batch in listing["data"]
    ]
    table = format_table(rows, ("id", "status", "model", "priority", "lines", "weights", "waiting"))
    print_result(listing, table or "No batch was found", as_json=remote.json)


@commands.command()
@with_option_groups
def usage(
    remote: RemoteOptions,
    since: Annotated[str | None, typer.Option(metavar="DAY", help="The first day, in UTC.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day, in UTC.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
) -> None:
    """Show the jobs and tokens of each tenant, model and day. Other tenants' need an admin key.

    \b
    Example:
      headrace usage --since 2027-01-01
    """
    wanted = {"since": since, "until": until, "tenant": tenant}
    listing = remote.client().get("/v1/usage", **{name: v for name, v in wanted.items() if v})
    columns = ("day", "tenant", "model", "jobs", "input_tokens", "cached_tokens", "output_tokens")
    table = format_table(listing["data"], columns)
    print_result(listing, table or "No usage was found", as_json=remote.json)


@commands.command()
@with_option_groups
def workers(remote: RemoteOptions) -> None:
    """List the live workers. This command needs an admin key.

    \b
    Example:
      headrace workers --url http://localhost:8000
    """
    listing = remote.client().get("/v1/workers")
    columns = ("id", "model", "slots", "running", "kv_use", "fingerprint", "unready_reason")
    print_result(
        listing, format_table(listing["data"], columns) or "No worker is alive", as_json=remote.json
    )


def model_name(model: str | None) -> str | None:
    """Return the name under which a model given as `[NAME=]SOURCE[@REVISION]` is served.

    One value of HEADRACE_MODEL then works both for a worker and for client commands.
    """
    return ModelSource.parse(model).name if model else None


def with_reason(row: Json) -> Json:
    """Add the column `waiting`, with the code of the row's wait reason."""
    return row | {"waiting": (row.get("wait_reason") or {}).get("code")}


def _api_path(work_id: str) -> str:
    kind, _, rest = work_id.partition("_")
    if kind not in ("job", "batch") or not rest.isalnum():
        raise ConfigurationError(f"{work_id!r} is not the id of a job or a batch")
    return f"/v1/{'jobs' if kind == 'job' else 'batches'}/{work_id}"


def _wait_for_end(remote: RemoteOptions, work_id: str) -> Json:
    client = remote.client()
    try:
        while (work := client.get(_api_path(work_id), wait=60))["status"] in UNFINISHED_STATUSES:
            pass
    except Unavailable as error:
        raise Unavailable(f"{error}. Later, try: headrace status {work_id} --wait") from error
    return work


def _summary(work: Json) -> str:
    line = f"{work['id']} is {work['status']}"
    waiting = [f"Waiting: {reason['message']}"] if (reason := work.get("wait_reason")) else []
    if work["object"] == "batch":
        lines = [f"{line}: {format_counts(work)}", *waiting, *format_problems(work)]
        lines += format_weights(work.get("fingerprints", []))
        if num_cut_off(work) and work["status"] not in UNFINISHED_STATUSES:
            retry = f'POST {{"max_tokens": N}} to /v1/batches/{work["id"]}/retry'
            lines.append(f"To run the cut-off lines again with a larger limit, {retry}")
        return "\n".join(lines)
    if work["queue_position"]:
        line += f", number {work['queue_position']} in its queue"
    answer = [_answer_text(work)] if work["result"] or work["error"] else []
    return "\n".join([line, *waiting, *answer])


def _answer_text(job: Json) -> str:
    if not (result := job["result"]):
        return f"{job['status']}: {job['error']['message']}" if job["error"] else str(job["status"])
    with contextlib.suppress(KeyError, TypeError, ValueError):
        (choice,) = result["choices"]
        return "".join(choice["text"] if "text" in choice else choice["message"]["content"])
    return json.dumps(result, ensure_ascii=False)
