"""The `headrace` command, assembled from its subcommands.

Subcommands defer their heavy imports until they run, so that the others start quickly.
"""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gpu_worker.logs import log_to_stderr
from headrace import admin, remote, service_commands
from headrace.bench.command import bench
from headrace.console import EXPECTED_ERRORS, format_error
from headrace.options import PACKAGES
from headrace.run.command import run

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(admin.keys, name="keys")
app.add_typer(admin.tenants, name="tenants")
app.add_typer(remote.queues, name="queues")
app.add_typer(remote.commands)
for command in (
    bench,
    service_commands.serve,
    service_commands.api,
    service_commands.worker,
    service_commands.tasks,
    run,
    admin.migrate,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def headrace(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A durable job queue and an LLM engine, for work that can wait."""


def main() -> None:
    log_to_stderr(*PACKAGES)
    try:
        app(prog_name="headrace")
    except EXPECTED_ERRORS as error:
        sys.exit(format_error(error))
