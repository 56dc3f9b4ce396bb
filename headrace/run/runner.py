"""The steps of `headrace run`."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_worker.engine.errors import DraftError, SetupError
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.runtime.upstream.source import AnySource, UpstreamSource, parse_models
from headrace.client import ServiceClient
from headrace.inference_options import InferenceOptions
from headrace.options import DEFAULT_MODEL, RunOptions
from headrace.run.batch_runner import BatchInput, BatchRunner, require_model
from headrace.run.display import ProgressBar, print_errors, print_status, print_summary
from headrace.run.estimate import FileWorkload, print_estimate
from headrace.run.exit_status import ExitStatus
from headrace.run.host import RunHost, naming_a_full_disk
from headrace.run.input_file import InputFile, open_input
from headrace.run.precheck import Models, PrecheckReport, precheck_file
from headrace.run.retry import fingerprints_in, merge_results, write_retry_input
from headrace.run.state import atomic_write, check_output, open_state
from headrace.tables.formats import TableFormat
from jobs.ingest.parser import EMPTY, ValidationFailure
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json
from jobs.model.limits import Limits


def check_file(
    path: Path, target: RunOptions, inference: InferenceOptions, limits: Limits
) -> ExitStatus:
    with naming_a_full_disk(Path(tempfile.gettempdir())), open_input(path, limits) as file:
        report = precheck_file(
            file, limits, _ask_service(target) if target.url else _assume(target)
        )
        if inference.max_loaded and len(report.models) > 1 and not (target.url or target.models):
            report = precheck_file(file, limits, Models.among(_named_by_lines(report)))
    _print_failures(
        file, report, sorted(report.file_errors + report.line_errors, key=lambda e: e.line or 0)
    )
    if report.file_errors:
        return ExitStatus.DID_NOT_RUN
    total, invalid = report.num_requests, report.num_invalid_lines
    print_status(f"{file.name} has {total:,} requests, of which {invalid:,} are invalid")
    return ExitStatus.SOME_FAILED if invalid else ExitStatus.ALL_SUCCEEDED


def estimate_file(
    path: Path, target: RunOptions, inference: InferenceOptions, limits: Limits
) -> ExitStatus:
    started = time.monotonic()
    with naming_a_full_disk(Path(tempfile.gettempdir())), open_input(path, limits) as file:
        if not (report := _precheck(file, target, limits)):
            return ExitStatus.DID_NOT_RUN
        host = RunHost(target, _choose_models(report, target, inference), inference, limits)
        with _blaming_the_lines(report, target):
            return print_estimate(FileWorkload(file, report.endpoint, limits), host, started)


def run_file(
    path: Path,
    output: Path,
    target: RunOptions,
    inference: InferenceOptions,
    limits: Limits,
    retry_max_tokens: int | None = None,
) -> ExitStatus:
    started, folder = time.monotonic(), output.resolve().parent
    with naming_a_full_disk(folder), contextlib.ExitStack() as opened:
        file = opened.enter_context(open_input(path, limits, folder))
        if not (report := _precheck(file, target, limits)):
            return ExitStatus.DID_NOT_RUN
        check_output(output, file.origin)
        host = RunHost(target, _choose_models(report, target, inference), inference, limits)
        task = {"input": file.digest(), **host.identity}
        task["--retry-max-tokens"] = str(retry_max_tokens) if retry_max_tokens else None
        if retry_max_tokens:
            if not output.exists():
                raise ConfigurationError(f"--retry-max-tokens needs a finished run's {output}")
            chosen = opened.enter_context(tempfile.TemporaryFile(dir=folder))
            lines = file.lines(limits)
            if not write_retry_input(lines, report.endpoint, output, retry_max_tokens, chosen):
                print_status(f"No line of {output} failed or was cut off")
                return ExitStatus.ALL_SUCCEEDED
            file = replace(file, raw=chosen)
        state = opened.enter_context(open_state(output.resolve(), task))
        is_retry = retry_max_tokens is not None
        if output.exists() and not is_retry:
            again = "" if state.is_resumed else "Every line will run again. "
            print_status(f"{output} already exists. {again}It will be replaced when the run ends.")
        work = partial(_run_batch, file, report.endpoint, output.resolve(), is_retry)
        with _blaming_the_lines(report, target):
            batch = host.execute(state, work)
        state.remove()
    if batch["errors"]:
        print_errors(file.name, batch["errors"]["data"])
        return ExitStatus.DID_NOT_RUN
    if is_retry:
        batch |= {"fingerprints": fingerprints_in(output)}
    print_summary(batch, output, time.monotonic() - started, is_retry=is_retry)
    return ExitStatus.SOME_FAILED if batch["request_counts"]["failed"] else ExitStatus.ALL_SUCCEEDED


def _run_batch(
    file: InputFile, endpoint: str, output: Path, is_retry: bool, runner: BatchRunner
) -> Json:
    def write_output(batch: Json) -> None:
        with atomic_write(output, runner.state.folder) as target:
            if is_retry:
                target.writelines(merge_results(output, runner.result_lines(batch)))
            else:
                runner.client.download_results(batch, target)

    # The same lines may be compressed to other bytes next time.
    is_repeatable = not file.is_gzip
    lines = BatchInput(Path(file.name).name, file.as_given(), endpoint, is_repeatable)
    with ProgressBar("lines") as bar:
        return runner.run(lines, bar.show, write_output)


def _precheck(file: InputFile, target: RunOptions, limits: Limits) -> PrecheckReport | None:
    """Return the file's report, or print the errors that keep it from running."""
    report = precheck_file(file, limits, _assume(target))
    _print_failures(file, report, report.file_errors)
    return None if report.file_errors else report


def _print_failures(
    file: InputFile, report: PrecheckReport, failures: list[ValidationFailure]
) -> None:
    may_be_table = not report.num_requests and failures != [EMPTY]
    # If the file is a table, all its lines have the same error, so show only the first.
    if may_be_table and TableFormat.of(file.name) not in (None, TableFormat.JSONL):
        failures = failures[:1]
    print_errors(file.name, (failure.as_json() for failure in failures))
    if may_be_table:
        print_status("To run a prompt on each row of a table, use `headrace map`.")


@contextlib.contextmanager
def _blaming_the_lines(report: PrecheckReport, target: RunOptions) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        if isinstance(error, DraftError) or target.models or not report.models:
            raise
        raise SetupError(f"{error} (the lines name it; --model runs them on another)") from error


def _assume(target: RunOptions) -> Models:
    if len(sources := parse_models(target.models)) > 1:
        return Models.among(sources)
    return Models.any_one(is_upstream=any(isinstance(s, UpstreamSource) for s in sources))


def _ask_service(target: RunOptions) -> Models:
    catalog = ServiceClient(str(target.url), target.api_key).catalog()
    require_model(target.only_model, catalog.names)
    return Models(catalog, target.only_model)


def _choose_models(
    report: PrecheckReport, target: RunOptions, inference: InferenceOptions
) -> list[AnySource]:
    if target.url:
        return []
    if target.models:
        return parse_models(target.models)
    # Only the operator chooses URLs, so a model that the lines name is never an upstream one.
    if len(named := sorted(report.models)) <= 1:
        return [ModelSource.parse(min(named, default=DEFAULT_MODEL))]
    if not inference.max_loaded:
        names = ", ".join(f"{name!r:.100}" for name in named[:10])
        raise ConfigurationError(
            f"The lines name several models ({names}); choose one with --model, "
            "or run them all with --max-loaded 1"
        )
    sources = _named_by_lines(report)
    # A misspelt name is found before any line runs, since mending the file begins a new run.
    with _blaming_the_lines(report, target):
        for source in sources:
            source.fetch_config()
    return [*sources]


def _named_by_lines(report: PrecheckReport) -> list[ModelSource]:
    return [replace(ModelSource.parse(name), name=name) for name in sorted(report.models)]
