"""The steps of `headrace run`, and its exit status."""

import math
import tempfile
import threading
import time
from enum import IntEnum
from functools import partial
from pathlib import Path

from gpu_worker.engine.errors import DraftError, SetupError
from gpu_worker.runtime.model_source import ModelSource
from headrace.client import ServiceClient
from headrace.inference import Inference
from headrace.listening import listen_on_file
from headrace.options import (
    DEFAULT_MODEL,
    Auth,
    Keeping,
    Queueing,
    Recovery,
    RunTarget,
    Storage,
    Webhooks,
)
from headrace.run.bookmark import Bookmark
from headrace.run.display import say, say_faults, say_summary
from headrace.run.follow import Run
from headrace.run.survey import Survey, survey_file
from headrace.supervisor import run_parts
from jobs.model.errors import ConfigurationError, Unavailable
from jobs.model.limits import Limits
from jobs.policies.scaling import ScalingConfig


class Exit(IntEnum):
    ALL_SUCCEEDED = 0
    SOME_FAILED = 1
    DID_NOT_RUN = 2
    INTERRUPTED = 130


def check_file(file: Path, limits: Limits) -> Exit:
    survey = survey_file(file, limits)
    faults = sorted(survey.faults + survey.refused, key=lambda fault: fault.line or 0)
    say_faults(file, (fault.as_json() for fault in faults))
    if survey.faults:
        return Exit.DID_NOT_RUN
    say(f"{file} has {survey.num_requests:,} requests, of which {survey.num_refused:,} are invalid")
    return Exit.SOME_FAILED if survey.num_refused else Exit.ALL_SUCCEEDED


def run_file(
    file: Path, output: Path, target: RunTarget, inference: Inference, limits: Limits
) -> Exit:
    started, survey = time.monotonic(), survey_file(file, limits)
    if survey.faults:
        say_faults(file, (fault.as_json() for fault in survey.faults))
        return Exit.DID_NOT_RUN
    if output.exists() and (not output.is_file() or output.samefile(file)):
        raise ConfigurationError("--output should be a plain file, and not the input")
    source = None if target.url else _choose_model(survey, target.model)
    place = target.url or (str(target.data_dir.resolve()) if target.data_dir else None)
    task = {"input": survey.digest, "--model": target.model, "--url or --data-dir": place}
    bookmark = Bookmark(output.resolve(), task)
    model = source.name if source else target.model
    run = Run(file, output.resolve(), survey.endpoint, model, bookmark)
    if bookmark.is_resumed:
        say(f"Resuming the run in {bookmark.folder}")
    try:
        if source:
            _run_here(run, source, Storage(target.data_dir or bookmark.folder), inference, limits)
        else:
            client = ServiceClient(str(target.url), target.api_key)
            run_parts([partial(run.follow, client)], threading.Event())
    except (ConfigurationError, SetupError, Unavailable) as error:
        # A run that could never start must not stand in the way of the mended command.
        if not bookmark.is_resumed and not (run.has_results if source else bookmark.batch_id):
            bookmark.remove()
        is_the_models_fault = isinstance(error, SetupError) and not isinstance(error, DraftError)
        if is_the_models_fault and survey.models and not target.model:
            raise SetupError(
                f"{error} (the lines name it; --model runs them on another)"
            ) from error
        raise
    if run.batch is None:
        say("Stopped. The same command resumes.")
        if target.url and bookmark.batch_id:
            say(f"The service goes on, unless you POST /v1/batches/{bookmark.batch_id}/cancel")
        return Exit.INTERRUPTED
    bookmark.remove()
    if run.batch["errors"]:
        say_faults(file, run.batch["errors"]["data"])
        return Exit.DID_NOT_RUN
    say_summary(run.batch, output, time.monotonic() - started)
    return Exit.SOME_FAILED if run.batch["request_counts"]["failed"] else Exit.ALL_SUCCEEDED


def _choose_model(survey: Survey, given: str | None) -> ModelSource:
    if given is None and len(survey.models) > 1:
        names = ", ".join(f"{name!r:.100}" for name in sorted(survey.models))
        raise ConfigurationError(
            f"The lines name several models ({names}); choose one with --model"
        )
    return ModelSource.parse(given or next(iter(survey.models), DEFAULT_MODEL))


def _run_here(
    run: Run, source: ModelSource, storage: Storage, inference: Inference, limits: Limits
) -> None:
    """The whole service, with its API on a socket that only this user can reach.

    In a folder that `serve` has used, it erases nothing and leaves the webhooks for `serve`.
    """
    from headrace.process import Process

    process = Process(storage, Queueing(), Recovery(stall_seconds=math.inf, grace_seconds=0))
    process.stand_alone([source.name])
    process.add_tasks(
        Keeping(retention_days=math.inf), Webhooks(), limits, ScalingConfig(), sends_webhooks=False
    )
    process.add_workers([source], inference)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/api"
        process.add_api(listen_on_file(path), Auth(), Webhooks(), limits, [source.name])
        process.run(partial(run.follow, ServiceClient("http://localhost", socket=path)))
