"""The command-line interface of `headrace run`. `runner.py` does the work."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from headrace.console import EXPECTED_ERRORS, format_error
from headrace.inference_options import InferenceOptions
from headrace.option_groups import with_option_groups
from headrace.options import LimitOptions, RunOptions
from jobs.model.errors import ConfigurationError


@with_option_groups
def run(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="IN.jsonl", help="An OpenAI batch file, plain or gzip, or - for standard input."
        ),
    ],
    target: RunOptions,
    inference: InferenceOptions,
    limits: LimitOptions,
    output: Annotated[
        Path | None, Option(help="The file to write: a line for each request, in the same order.")
    ] = None,
    check: Annotated[bool, Option("--check", help="Only validate the file.")] = False,
    retry_max_tokens: Annotated[
        int | None,
        Option(
            min=1,
            max=2**31 - 1,
            help="Run only the lines that --output has as cut off or failed, and update it. "
            "The cut-off lines get this token limit.",
        ),
    ] = None,
) -> None:
    """Run a batch file from start to end. After an interruption, the same command resumes.

    The exit status is 0 if every line succeeded, 1 if any failed, 2 if an error kept the run from
    starting or finishing, and 130 if the run was interrupted. A cut-off answer is reported, and
    counts as a success.
    """
    from headrace.run.runner import ExitStatus, check_file, run_file

    try:
        if check:
            raise typer.Exit(check_file(file, target, limits))
        if output is None:
            raise ConfigurationError("Give --output OUT.jsonl, or --check")
        raise typer.Exit(run_file(file, output, target, inference, limits, retry_max_tokens))
    except (*EXPECTED_ERRORS, OSError) as error:
        print(format_error(error), file=sys.stderr)
        raise typer.Exit(ExitStatus.DID_NOT_RUN) from None
