"""The `headrace` command, assembled from its subcommands.

Subcommands defer their heavy imports until they run, so that the others start quickly.
"""

import io
import sys
from typing import Annotated

import typer

from gpu_worker.logs import log_to_stderr
from headrace import admin, model_commands, queue_commands, remote, service_commands
from headrace.bench.command import bench
from headrace.console import EXPECTED_ERRORS, format_error
from headrace.map.command import map_command
from headrace.option_groups import GroupedHelpCommand
from headrace.options import PACKAGES
from headrace.run.command import run

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("map")(map_command)
for command in (
    run,
    service_commands.serve,
    service_commands.api,
    service_commands.worker,
    service_commands.tasks,
    admin.migrate,
    bench,
):
    app.command()(command)
app.add_typer(remote.commands)
app.add_typer(model_commands.commands, name="models")
app.add_typer(queue_commands.commands, name="queues")
app.add_typer(admin.keys, name="keys")
app.add_typer(admin.tenants, name="tenants")
for group in (app, *(added.typer_instance or app for added in app.registered_groups)):
    for registered in group.registered_commands:
        registered.cls = GroupedHelpCommand


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def headrace(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A durable job queue and an LLM engine, for work that can wait.

    \b
    Examples:
      headrace map tickets.csv --prompt 'Ticket: {text}' --choices billing,tech --output out.csv
      headrace run in.jsonl --output out.jsonl
      headrace serve --model HuggingFaceTB/SmolLM2-360M-Instruct
    """


def main() -> None:
    log_to_stderr(*PACKAGES)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An answer may have characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="headrace")
    except EXPECTED_ERRORS as error:
        sys.exit(format_error(error))
