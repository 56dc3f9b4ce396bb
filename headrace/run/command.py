"""The command-line interface of `headrace run`. `runner.py` does the work."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from headrace.inference_options import InferenceOptions
from headrace.option_groups import with_option_groups
from headrace.options import LimitOptions, RunOptions
from headrace.run.exit_status import exiting_on_errors
from jobs.model.errors import ConfigurationError

EstimateFlag = Annotated[
    bool, Option("--estimate", help="Only run a random sample, and say what the whole would take.")
]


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
    estimate: EstimateFlag = False,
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

    \b
    Example:
      headrace run in.jsonl --output out.jsonl
    """
    from headrace.run.runner import check_file, estimate_file, run_file

    with exiting_on_errors(can_resume=not (check or estimate)):
        if check:
            raise typer.Exit(check_file(file, target, inference, limits))
        if estimate:
            raise typer.Exit(estimate_file(file, target, inference, limits))
        if output is None:
            raise ConfigurationError("Give --output OUT.jsonl, --check or --estimate")
        raise typer.Exit(run_file(file, output, target, inference, limits, retry_max_tokens))
