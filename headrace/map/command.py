"""The command-line interface of `headrace map`. `runner.py` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from headrace.inference_options import InferenceOptions
from headrace.map.options import OutputOptions, TableOptions, TaskOptions
from headrace.option_groups import with_option_groups
from headrace.options import LimitOptions, RunOptions
from headrace.run.exit_status import exiting_on_errors
from jobs.model.errors import ConfigurationError


@with_option_groups
def map_command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="TABLE", help="A CSV, TSV, JSON Lines, Parquet or xlsx file, plain or gzip."
        ),
    ],
    wanted: OutputOptions,
    asked: TaskOptions,
    target: RunOptions,
    reading: TableOptions,
    inference: InferenceOptions,
    limits: LimitOptions,
) -> None:
    """Label, extract from or embed each row of a table, and write it with the new columns.

    After an interruption, the same command resumes. After failures, it tries only those rows again.
    The exit status is 0 if every row succeeded, 1 if any failed or was cut off, 2 if an error kept
    the run from starting or finishing, and 130 if the run was interrupted.

    \b
    Examples:
      headrace map tickets.csv --prompt 'Ticket: {text}' --choices billing,tech --output out.csv
      headrace map reviews.xlsx --prompt-file prompt.txt --schema review.json --limit 5
      headrace map docs.jsonl --embed '{title}: {body}' --output vectors.parquet
    """
    from headrace.map.runner import map_table

    with exiting_on_errors(can_resume=bool(wanted.output and not wanted.estimate)):
        if not (wanted.output or wanted.limit or wanted.estimate):
            raise ConfigurationError("Give --output, --limit or --estimate")
        raise typer.Exit(map_table(file, wanted, asked, reading, target, inference, limits))
