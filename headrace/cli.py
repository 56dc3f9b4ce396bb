"""The `headrace` command. Imports wait inside the commands, so that each loads only its parts."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from gpu_worker.engine.errors import SetupError
from gpu_worker.logs import log_to_stderr
from gpu_worker.runtime.model_source import ModelSource
from headrace import admin, remote
from headrace.bench.command import bench
from headrace.inference import Inference
from headrace.listening import listen
from headrace.option_groups import with_option_groups
from headrace.options import (
    DEFAULT_MODEL,
    PACKAGES,
    Auth,
    Http,
    InputLimits,
    Keeping,
    Logging,
    Ordering,
    Probes,
    Queueing,
    Recovery,
    RunTarget,
    Scaling,
    Storage,
    Webhooks,
)
from jobs.model.errors import ConfigurationError, Unavailable

MODEL_HELP = "[NAME=]SOURCE[@REVISION], where SOURCE is a Hugging Face name or a folder."
EXPECTED_ERRORS = (ConfigurationError, SetupError, Unavailable)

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
app.command()(bench)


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


@app.command()
@with_option_groups
def serve(
    http: Http,
    auth: Auth,
    storage: Storage,
    queueing: Queueing,
    recovery: Recovery,
    inference: Inference,
    webhooks: Webhooks,
    keeping: Keeping,
    limits: InputLimits,
    ordering: Ordering,
    scaling: Scaling,
    logging: Logging,
    model: Annotated[list[str], typer.Option(help=f"{MODEL_HELP} Repeatable.")] = [DEFAULT_MODEL],  # noqa: B006
) -> None:
    """Run the whole service in one command."""
    from headrace.process import Process

    logging.apply()
    sources = [ModelSource.parse(text) for text in model]
    names = [source.name for source in sources]
    if len(set(names)) < len(names):
        raise ConfigurationError("Two --model options have the same name")
    listener = listen(http.host, http.port)
    process = Process(storage, queueing, recovery)
    process.stand_alone(names)
    process.add_api(listener, auth, webhooks, limits, names, ordering.order)
    process.add_tasks(keeping, webhooks, limits, scaling.config())
    process.add_workers(sources, inference)
    process.run()


@app.command()
@with_option_groups
def api(
    http: Http,
    auth: Auth,
    storage: Storage,
    queueing: Queueing,
    webhooks: Webhooks,
    limits: InputLimits,
    ordering: Ordering,
    logging: Logging,
    model: Annotated[
        list[str], typer.Option(help="A model to accept jobs for before a worker serves it.")
    ] = [],  # noqa: B006
) -> None:
    """Run a cluster's HTTP server."""
    from headrace.process import Process

    logging.apply()
    listener = listen(http.host, http.port)
    process = Process(storage, queueing)
    process.join_cluster(needs_broker=False)  # a job is accepted once SQL has it
    names = [ModelSource.parse(text).name for text in model]
    process.add_api(listener, auth, webhooks, limits, names, ordering.order)
    process.run()


@app.command()
@with_option_groups
def worker(
    storage: Storage,
    queueing: Queueing,
    recovery: Recovery,
    inference: Inference,
    probes: Probes,
    logging: Logging,
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
) -> None:
    """Run one of a cluster's workers."""
    from headrace.process import Process

    logging.apply()
    source = ModelSource.parse(model)
    process = Process(storage, queueing, recovery)
    process.join_cluster()
    process.add_probes(probes)
    process.add_worker(source, inference)
    process.run()


@app.command()
@with_option_groups
def tasks(
    storage: Storage,
    queueing: Queueing,
    probes: Probes,
    webhooks: Webhooks,
    keeping: Keeping,
    limits: InputLimits,
    scaling: Scaling,
    logging: Logging,
) -> None:
    """Run a cluster's dispatcher, and the Celery worker that reads batches and sends webhooks."""
    from headrace.process import Process

    logging.apply()
    process = Process(storage, queueing)
    process.join_cluster()
    process.add_probes(probes)
    process.add_tasks(keeping, webhooks, limits, scaling.config())
    process.run()


@app.command()
@with_option_groups
def run(
    file: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="An OpenAI batch file.")],
    target: RunTarget,
    inference: Inference,
    limits: InputLimits,
    output: Annotated[
        Path | None, typer.Option(help="Gets a line for each request, in the same order.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Only validate the file.")] = False,
) -> None:
    """Run a batch file from start to end. After an interruption, the same command resumes.

    The exit status is 0 if every line succeeded, 1 if any failed, and 2 if the file did not run.
    """
    from headrace.run.command import Exit, check_file, run_file

    try:
        if check:
            raise typer.Exit(check_file(file, limits))
        if output is None:
            raise ConfigurationError("Give --output OUT.jsonl, or --check")
        raise typer.Exit(run_file(file, output, target, inference, limits))
    except (*EXPECTED_ERRORS, OSError) as error:
        print(_one_line(error), file=sys.stderr)
        raise typer.Exit(Exit.DID_NOT_RUN) from None


@app.command()
@with_option_groups
def migrate(storage: Storage) -> None:
    """Bring the database up to date."""
    import migrations
    from headrace.process import open_database

    database = open_database(storage)
    migrations.upgrade(database)
    print(f"The database at {database.name} is up to date")


def main() -> None:
    log_to_stderr(*PACKAGES)
    try:
        app(prog_name="headrace")
    except EXPECTED_ERRORS as error:
        sys.exit(_one_line(error))


def _one_line(error: Exception) -> str:
    return f"headrace: {' '.join(str(error).split())}"
