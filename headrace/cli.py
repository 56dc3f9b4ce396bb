"""The `headrace` command. Imports wait inside the commands, so that each loads only its parts."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gpu_worker.engine.errors import SetupError
from gpu_worker.logs import log_to_stderr
from gpu_worker.model_source import ModelSource
from headrace.listening import listen
from headrace.option_groups import with_option_groups
from headrace.options import DEFAULT_MODEL, Http, Inference, Probes, Queueing, Storage
from jobs.errors import ConfigurationError, Unavailable

MODEL_HELP = "[NAME=]SOURCE[@REVISION], where SOURCE is a Hugging Face name or a folder."

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
    storage: Storage,
    queueing: Queueing,
    inference: Inference,
    model: Annotated[list[str], typer.Option(help=f"{MODEL_HELP} Repeatable.")] = [DEFAULT_MODEL],  # noqa: B006
) -> None:
    """Run the whole service in one command."""
    from headrace.process import Process

    sources = [ModelSource.parse(text) for text in model]
    names = [source.name for source in sources]
    if len(set(names)) < len(names):
        raise ConfigurationError("Two --model options have the same name")
    listener = listen(http.host, http.port)
    process = Process(storage, queueing)
    process.stand_alone(names)
    process.add_dispatcher()
    process.add_workers(sources, inference)
    process.add_api(listener, http, names)
    process.run()


@app.command()
@with_option_groups
def api(
    http: Http,
    storage: Storage,
    queueing: Queueing,
    model: Annotated[
        list[str], typer.Option(help="A model to accept jobs for before a worker serves it.")
    ] = [],  # noqa: B006
) -> None:
    """Run a cluster's HTTP server."""
    from headrace.process import Process

    listener = listen(http.host, http.port)
    process = Process(storage, queueing)
    process.join_cluster(needs_broker=False)  # a job is accepted once SQL has it
    process.add_api(listener, http, [ModelSource.parse(text).name for text in model])
    process.run()


@app.command()
@with_option_groups
def worker(
    storage: Storage,
    queueing: Queueing,
    inference: Inference,
    probes: Probes,
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
) -> None:
    """Run one of a cluster's workers."""
    from headrace.process import Process

    source = ModelSource.parse(model)
    process = Process(storage, queueing)
    process.join_cluster()
    process.add_probes(probes)
    process.add_worker(source, inference)
    process.run()


@app.command()
@with_option_groups
def tasks(storage: Storage, queueing: Queueing, probes: Probes) -> None:
    """Run a cluster's dispatcher, which feeds the queues and recovers the jobs of dead workers."""
    from headrace.process import Process

    process = Process(storage, queueing)
    process.join_cluster()
    process.add_probes(probes)
    process.add_dispatcher()
    process.run()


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
    log_to_stderr("api", "gpu_worker", "headrace", "jobs")
    try:
        app(prog_name="headrace")
    except (ConfigurationError, SetupError, Unavailable) as error:
        sys.exit(f"headrace: {' '.join(str(error).split())}")
