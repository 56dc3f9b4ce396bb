"""The exit status of `run` and `map`, and how their errors and interruptions end them."""

import contextlib
import sys
from collections.abc import Iterator
from enum import IntEnum

import typer

from headrace.console import EXPECTED_ERRORS, format_error


class ExitStatus(IntEnum):
    ALL_SUCCEEDED = 0
    SOME_FAILED = 1
    DID_NOT_RUN = 2
    INTERRUPTED = 130


class Stopped(Exception):
    """A signal has interrupted the command, or its local service has failed.

    A message, if there is one, says what goes on without the command.
    """


@contextlib.contextmanager
def exiting_on_errors(*, can_resume: bool) -> Iterator[None]:
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stopped:
        advice = " The same command resumes." if can_resume else ""
        print(f"Stopped.{advice}\n{stopped}".strip(), file=sys.stderr)
        raise typer.Exit(ExitStatus.INTERRUPTED) from None
    except (*EXPECTED_ERRORS, OSError) as error:
        print(format_error(error), file=sys.stderr)
        raise typer.Exit(ExitStatus.DID_NOT_RUN) from None
