"""The steps of `headrace run`, and its exit status."""

import contextlib
import math
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import partial
from os.path import samestat
from pathlib import Path

from gpu_worker.engine.errors import DraftError, SetupError
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.runtime.upstream.source import AnySource, UpstreamSource, parse_model
from headrace.client import ServiceClient
from headrace.inference_options import InferenceOptions
from headrace.options import (
    DEFAULT_MODEL,
    AuthOptions,
    QueueOptions,
    RecoveryOptions,
    RetentionOptions,
    RunOptions,
    StorageOptions,
    WebhookOptions,
)
from headrace.run.batch_run import BatchRun, require_model
from headrace.run.display import print_errors, print_status, print_summary
from headrace.run.input_file import InputFile, open_input
from headrace.run.precheck import Models, PrecheckReport, precheck_file
from headrace.run.retry import write_retry_input
from headrace.run.state import RunState
from headrace.sockets import listen_on_file
from headrace.supervisor import run_components
from jobs.ingest.parser import BatchLine, read_lines
from jobs.model.errors import ConfigurationError, DiskFull, Unavailable
from jobs.model.limits import Limits
from jobs.policies.scaling import ScalingConfig

# A local run only waits for its own service to tidy up. A shared service may also get room back as
# its files expire or other users delete theirs.
LOCAL_DISK_WAIT_SECONDS = 2
REMOTE_DISK_WAIT_SECONDS = 300


class ExitStatus(IntEnum):
    ALL_SUCCEEDED = 0
    SOME_FAILED = 1
    DID_NOT_RUN = 2
    INTERRUPTED = 130


def check_file(path: Path, target: RunOptions, limits: Limits) -> ExitStatus:
    with _naming_a_full_disk(Path(tempfile.gettempdir())), open_input(path, limits) as file:
        report = precheck_file(
            file, limits, _ask_service(target) if target.url else _assume(target)
        )
    errors = sorted(report.file_errors + report.line_errors, key=lambda error: error.line or 0)
    print_errors(file.name, (error.as_json() for error in errors))
    if report.file_errors:
        return ExitStatus.DID_NOT_RUN
    total, invalid = report.num_requests, report.num_invalid_lines
    print_status(f"{file.name} has {total:,} requests, of which {invalid:,} are invalid")
    return ExitStatus.SOME_FAILED if invalid else ExitStatus.ALL_SUCCEEDED


def run_file(
    path: Path,
    output: Path,
    target: RunOptions,
    inference: InferenceOptions,
    limits: Limits,
    retry_max_tokens: int | None = None,
) -> ExitStatus:
    started, folder = time.monotonic(), output.resolve().parent
    with _naming_a_full_disk(folder), contextlib.ExitStack() as opened:
        file = opened.enter_context(open_input(path, limits, folder))
        report = precheck_file(file, limits, _assume(target))
        if report.file_errors:
            print_errors(file.name, (error.as_json() for error in report.file_errors))
            return ExitStatus.DID_NOT_RUN
        if output.exists() and (not output.is_file() or samestat(output.stat(), file.origin)):
            raise ConfigurationError("--output should be a plain file, and not the input")
        source = None if target.url else _choose_model(report, target.model)
        task = _describe_task(file, target, retry_max_tokens)
        if retry_max_tokens:
            if not output.exists():
                raise ConfigurationError(f"--retry-max-tokens needs a finished run's {output}")
            chosen = opened.enter_context(tempfile.TemporaryFile(dir=folder))
            lines = (n for n in read_lines(file.expanded(), limits) if isinstance(n, BatchLine))
            if not write_retry_input(lines, report.endpoint, output, retry_max_tokens, chosen):
                print_status(f"No line of {output} failed or was cut off")
                return ExitStatus.ALL_SUCCEEDED
            file = replace(file, raw=chosen)
        state, model = RunState(output.resolve(), task), source.name if source else target.model
        is_retry = retry_max_tokens is not None
        if output.exists() and not is_retry:
            again = "" if state.is_resumed else "Every line will run again. "
            print_status(f"{output} already exists. {again}It will be replaced when the run ends.")
        disk_wait = LOCAL_DISK_WAIT_SECONDS if source else REMOTE_DISK_WAIT_SECONDS
        run = BatchRun(file, output.resolve(), report.endpoint, model, state, disk_wait, is_retry)
        _execute(run, source, report, target, inference, limits)
    return _conclude(run, output, target, time.monotonic() - started)


@contextlib.contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DiskFull.ERRNOS:
            raise
        raise _no_room(f"Cannot write to {error.filename or folder}: {error.strerror}") from error


def _no_room(cause: str) -> DiskFull:
    return DiskFull(f"{cause}. Once there is room, the same command resumes")


def _describe_task(
    file: InputFile, target: RunOptions, retry_max_tokens: int | None
) -> dict[str, str | None]:
    """Return what must be the same for an unfinished run to be resumed."""
    location = target.url or (str(target.data_dir.resolve()) if target.data_dir else None)
    return {
        "input": file.digest(),
        "--model": target.model,
        "--url or --data-dir": location,
        "--retry-max-tokens": str(retry_max_tokens) if retry_max_tokens else None,
    }


def _execute(
    run: BatchRun,
    source: AnySource | None,
    report: PrecheckReport,
    target: RunOptions,
    inference: InferenceOptions,
    limits: Limits,
) -> None:
    state = run.state
    if state.is_resumed:
        print_status(f"Resuming the run in {state.folder}")
    try:
        if source:
            _run_locally(
                run, source, StorageOptions(target.data_dir or state.folder), inference, limits
            )
        else:
            client = ServiceClient(str(target.url), target.api_key)
            run_components([partial(run.run_to_end, client)], threading.Event())
    except DiskFull as error:
        # With nothing stored, the state would only keep a smaller file from being tried.
        if not state.file_id and not state.batch_id:
            state.remove()
        local = f"The disk that holds {target.data_dir or state.folder} is full, or nearly so"
        raise _no_room(local if source else str(error)) from error
    except (ConfigurationError, SetupError, Unavailable) as error:
        # Remove the state of a new run that has nothing to resume. Otherwise a retry with a
        # corrected file, model or URL would be refused as conflicting with an unfinished run.
        if not state.is_resumed and not (run.has_results if source else state.batch_id):
            state.remove()
        is_model_error = isinstance(error, SetupError) and not isinstance(error, DraftError)
        if is_model_error and report.models and not target.model:
            raise SetupError(
                f"{error} (the lines name it; --model runs them on another)"
            ) from error
        raise


def _conclude(run: BatchRun, output: Path, target: RunOptions, seconds: float) -> ExitStatus:
    state = run.state
    if run.batch is None:
        print_status("Stopped. The same command resumes.")
        if target.url and state.batch_id:
            print_status(
                f"The service goes on, unless you POST /v1/batches/{state.batch_id}/cancel"
            )
        return ExitStatus.INTERRUPTED
    state.remove()
    if run.batch["errors"]:
        print_errors(run.input.name, run.batch["errors"]["data"])
        return ExitStatus.DID_NOT_RUN
    print_summary(run.batch, output, seconds, is_retry=run.is_retry)
    has_failures = run.batch["request_counts"]["failed"]
    return ExitStatus.SOME_FAILED if has_failures else ExitStatus.ALL_SUCCEEDED


def _assume(target: RunOptions) -> Models:
    source = parse_model(target.model) if target.model else None
    return Models.any_one(is_upstream=isinstance(source, UpstreamSource))


def _ask_service(target: RunOptions) -> Models:
    catalog = ServiceClient(str(target.url), target.api_key).catalog()
    require_model(target.model, catalog.names)
    return Models(catalog, target.model)


def _choose_model(report: PrecheckReport, given: str | None) -> AnySource:
    if given is None and len(report.models) > 1:
        names = ", ".join(f"{name!r:.100}" for name in sorted(report.models))
        raise ConfigurationError(
            f"The lines name several models ({names}); choose one with --model"
        )
    # Only the operator chooses URLs, so a model that the lines name is never an upstream one.
    return (
        parse_model(given)
        if given
        else ModelSource.parse(min(report.models, default=DEFAULT_MODEL))
    )


def _run_locally(
    run: BatchRun,
    source: AnySource,
    storage: StorageOptions,
    inference: InferenceOptions,
    limits: Limits,
) -> None:
    """Run the batch on a service in this process, over a socket that only this user can reach.

    The database may be one that `headrace serve` also uses, so retention and webhooks are off.
    """
    from headrace.process import Process

    process = Process(
        storage, QueueOptions(), RecoveryOptions(stall_seconds=math.inf, grace_seconds=0)
    )
    process.start_standalone([source.name])
    process.add_tasks(
        RetentionOptions(retention_days=math.inf),
        WebhookOptions(),
        limits,
        ScalingConfig(),
        sends_webhooks=False,
    )
    process.add_workers([source], inference)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/api"
        process.add_api(listen_on_file(path), AuthOptions(), WebhookOptions(), limits, [source])
        process.run(partial(run.run_to_end, ServiceClient("http://localhost", socket=path)))
