"""The commands under `headrace queues`, which call a running service."""

from typing import Annotated

import typer

from headrace.console import format_table, print_result
from headrace.option_groups import with_option_groups
from headrace.remote import ModelOption, RemoteOptions, model_name, with_reason
from jobs.model.job import Json, PriorityName

commands = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="List, pause and resume queues."
)

QueuePriority = Annotated[
    PriorityName | None, typer.Option(show_default="all three", help="The priority of the queue.")
]


@commands.command("list")
@with_option_groups
def list_queues(remote: RemoteOptions) -> None:
    """Show each queue, and the workers that each model needs. This command needs an admin key.

    \b
    Example:
      headrace queues list
    """
    _show_queues(remote.client().get("/v1/queues"), remote)


@commands.command()
@with_option_groups
def pause(remote: RemoteOptions, model: ModelOption = None, priority: QueuePriority = None) -> None:
    """Stop starting a queue's jobs. New jobs are still accepted, and running jobs finish.

    \b
    Example:
      headrace queues pause --priority low
    """
    selection = {"model": model_name(model), "priority": priority}
    _show_queues(remote.client().post("/v1/queues/pause", selection), remote)


@commands.command()
@with_option_groups
def resume(
    remote: RemoteOptions, model: ModelOption = None, priority: QueuePriority = None
) -> None:
    """Let a paused queue start jobs again.

    \b
    Example:
      headrace queues resume --priority low
    """
    selection = {"model": model_name(model), "priority": priority}
    _show_queues(remote.client().post("/v1/queues/resume", selection), remote)


def _show_queues(listing: Json, remote: RemoteOptions) -> None:
    queue_columns = (
        "model",
        "priority",
        "paused",
        "depth",
        "running",
        "oldest_seconds",
        "drain_rate",
        "waiting",
    )
    model_columns = ("model", "workers", "desired_workers", "tokens_per_second")
    tables = (
        format_table(list(map(with_reason, listing["data"])), queue_columns),
        format_table(listing["models"], model_columns),
    )
    text = "\n\n".join(tables).strip()
    print_result(
        listing,
        text or "No model is known yet, or `headrace tasks` has not run",
        as_json=remote.json,
    )
