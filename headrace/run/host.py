"""Where `run` and `map` do their work: on the service at --url, or on one in this process."""

import contextlib
import math
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from gpu_worker.engine.errors import SetupError
from gpu_worker.runtime.upstream.source import AnySource
from headrace.client import ServiceClient
from headrace.engines import start_engines
from headrace.inference_options import InferenceOptions
from headrace.options import (
    AuthOptions,
    QueueOptions,
    RecoveryOptions,
    RetentionOptions,
    RunOptions,
    StorageOptions,
    WebhookOptions,
)
from headrace.run.batch_runner import BatchRunner
from headrace.run.display import print_status
from headrace.run.exit_status import Stopped
from headrace.run.state import RunState
from headrace.sockets import listen_on_file
from headrace.supervisor import STOP_SIGNALS, run_components
from jobs.model.errors import ConfigurationError, DiskFull, Unavailable
from jobs.model.limits import Limits
from jobs.policies.scaling import ScalingConfig

Result = TypeVar("Result")

# A local run only waits for its own service to tidy up. A shared service may also get room back as
# its files expire or other users delete theirs.
LOCAL_DISK_WAIT_SECONDS = 2
REMOTE_DISK_WAIT_SECONDS = 300


@dataclass(frozen=True)
class RunHost:
    target: RunOptions
    sources: list[AnySource]  # These are the models to load. There are none with --url.
    inference: InferenceOptions
    limits: Limits

    @property
    def identity(self) -> dict[str, str | None]:
        """Return the options that must be the same for an unfinished run to be resumed."""
        target = self.target
        location = target.url or (str(target.data_dir.resolve()) if target.data_dir else None)
        return {"--model": " ".join(target.models) or None, "--url or --data-dir": location}

    def execute(self, state: RunState, work: Callable[[BatchRunner], Result]) -> Result:
        """Return the result of the work. Raise Stopped if a signal interrupts it."""
        if state.is_resumed:
            print_status(f"Resuming the run in {state.folder}")
        try:
            return self._run_until_stopped(state, work)
        except DiskFull as error:
            # There is nothing to resume, and a leftover state would refuse a smaller input file.
            if not (state.file_id or state.batch_id or state.has_results):
                state.remove()
            local = f"The disk that holds {self._data_dir(state)} is full, or nearly so"
            raise _no_room(local if self.sources else str(error)) from error
        except (ConfigurationError, SetupError, Unavailable):
            # Remove the state of a new run that has nothing to resume. Otherwise a retry with a
            # corrected file, model or URL would be refused as conflicting with an unfinished run.
            if not (state.is_resumed or state.has_results or (state.batch_id and not self.sources)):
                state.remove()
            raise

    def _run_until_stopped(self, state: RunState, work: Callable[[BatchRunner], Result]) -> Result:
        sources, results = self.sources, list[Result]()
        if sources:
            # Among several models, each line chooses its own.
            model = sources[0].name if len(sources) == 1 else None
        else:
            model = self.target.only_model
        disk_wait = LOCAL_DISK_WAIT_SECONDS if sources else REMOTE_DISK_WAIT_SECONDS

        def component(client: ServiceClient, stopping: threading.Event) -> None:
            try:
                results.append(work(BatchRunner(client, stopping, state, model, disk_wait)))
            except (Stopped, Unavailable):
                # A local service stops together with the run, and is then unavailable.
                if not stopping.is_set():
                    raise

        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        try:
            if sources:
                self._run_locally(self._data_dir(state), component)
            else:
                client = ServiceClient(str(self.target.url), self.target.api_key)
                run_components([partial(component, client)], threading.Event())
        finally:
            # The command may have more to do, which Ctrl-C must still interrupt.
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if not results:
            goes_on = f"The service goes on, unless you POST /v1/batches/{state.batch_id}/cancel"
            raise Stopped(goes_on if state.batch_id and not sources else "")
        return results[0]

    def _data_dir(self, state: RunState) -> Path:
        return self.target.data_dir or state.folder

    def _run_locally(
        self,
        data_dir: Path,
        component: Callable[[ServiceClient, threading.Event], None],
    ) -> None:
        """Run a service in this process, over a socket that only this user can reach.

        The database may be one that `headrace serve` also uses, so retention and webhooks are off.
        """
        with (
            start_engines(self.sources, self.inference) as engines,
            tempfile.TemporaryDirectory() as folder,
        ):
            from headrace.process import Process

            recovery, limits = RecoveryOptions(stall_seconds=math.inf, grace_seconds=0), self.limits
            process = Process(StorageOptions(data_dir), QueueOptions(), recovery)
            process.start_standalone([source.name for source in self.sources])
            retention, webhooks = RetentionOptions(retention_days=math.inf), WebhookOptions()
            process.add_tasks(retention, webhooks, limits, ScalingConfig(), sends_webhooks=False)
            process.add_workers(self.sources, self.inference, engines, is_one_run=True)
            path = f"{folder}/api"
            process.add_api(listen_on_file(path), AuthOptions(), webhooks, limits, self.sources)
            process.run(partial(component, ServiceClient("http://localhost", socket=path)))


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DiskFull.ERRNOS:
            raise
        raise _no_room(f"Cannot write to {error.filename or folder}: {error.strerror}") from error


def _no_room(cause: str) -> DiskFull:
    return DiskFull(f"{cause}. Once there is room, the same command resumes")
