"""Creates or resumes a command's batch on a service, and follows it to its end."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from headrace.client import NotFoundError, ServiceClient
from headrace.console import one_line
from headrace.run.display import print_status
from headrace.run.exit_status import Stopped
from headrace.run.state import RunState
from jobs.model.api_requests import NO_DEADLINE
from jobs.model.batch import BatchStatus
from jobs.model.errors import ConfigurationError, DiskFull, Outage
from jobs.model.job import Json

POLL_SECONDS = 1.0


class BatchLostError(ConfigurationError):
    """The service no longer has the file or the batch that the state names."""


class BatchInput(NamedTuple):
    name: str
    file: IO[bytes]
    endpoint: str
    # A resumed run would upload the same bytes, so the upload can have an idempotency key.
    is_repeatable: bool = False


def require_model(model: str | None, known: Collection[str]) -> None:
    if model and model not in known:
        raise ConfigurationError(f"The service has no model {model}; it has {list(known)}")


@dataclass
class BatchRunner:
    """Runs one batch at a time. The state knows that batch until `RunState.forget_batch`."""

    client: ServiceClient
    stopping: threading.Event
    state: RunState
    model: str | None
    disk_wait_seconds: float  # The run waits this long for room on the service's full disk.
    num_batches: int = 0
    told_reason: str | None = None

    def run(
        self, lines: BatchInput, show: Callable[[Json], None], collect: Callable[[Json], None]
    ) -> Json:
        """Return the batch once it has ended and been collected, or raise Stopped.

        `show` gets the counts of its lines as they change. `collect` gets the ended batch, unless
        it failed validation, and is called again if the service is down meanwhile.
        """
        self.num_batches += 1
        # A service that cannot be reached at the start is an error. Later, it is waited for.
        batch = self._find_or_create(lines) if self.num_batches == 1 else None
        outage, give_up_at = Outage("The run"), math.inf
        while not self.stopping.is_set():
            disk_full = None
            with outage:
                try:
                    batch = batch or self._find_or_create(lines)
                    self.state.has_results |= batch["request_counts"]["completed"] > 0
                    show(batch["request_counts"])
                    if BatchStatus(batch["status"]).has_ended:
                        if batch["status"] != BatchStatus.FAILED:
                            collect(batch)
                        return batch
                    batch = self._wait_for_news(batch)
                except DiskFull as error:
                    disk_full = error
                    raise
            if disk_full and time.monotonic() >= give_up_at:
                raise disk_full
            limit = time.monotonic() + self.disk_wait_seconds
            give_up_at = min(give_up_at, limit) if disk_full else math.inf
            if outage.ongoing:
                self.stopping.wait(POLL_SECONDS)
        raise Stopped

    def result_lines(self, batch: Json) -> Iterator[bytes]:
        """Yield an ended batch's results in input order, once all of them have been downloaded."""
        with tempfile.TemporaryFile(dir=self.state.folder) as results:
            self.client.download_results(batch, results)
            results.seek(0)
            yield from results

    def _find_or_create(self, lines: BatchInput) -> Json:
        state = self.state
        was_begun = state.file_id or state.batch_id
        try:
            return self.client.batch(state.batch_id) if state.batch_id else self._create(lines)
        except NotFoundError as error:
            if not was_begun:
                raise
            raise BatchLostError(
                f"The service no longer has this run; delete {state.folder} to start again"
            ) from error

    def _create(self, lines: BatchInput) -> Json:
        client, state = self.client, self.state
        # Listing the models also reveals a wrong --url before the file is uploaded.
        require_model(self.model, client.catalog().names)
        key = state.idempotency_key()
        if state.file_id is None:
            lines.file.seek(0)
            name = lines.name.encode(errors="replace").decode()
            state.file_id = client.upload(name, lines.file, key if lines.is_repeatable else None)
        request = {"input_file_id": state.file_id, "endpoint": lines.endpoint, "model": self.model}
        batch = client.create_batch(request | {"completion_window": NO_DEADLINE}, key)
        state.batch_id = batch["id"]
        return batch

    def _wait_for_news(self, batch: Json) -> Json:
        latest = self.client.batch(batch["id"], wait=POLL_SECONDS)
        if all(latest[key] == batch[key] for key in ("status", "request_counts")):
            # Workers claim nothing while the disk is full, which is not among a batch's reasons.
            self.client.check_disk()
            self._tell_reason(latest.get("wait_reason"))
        return latest

    def _tell_reason(self, reason: Json | None) -> None:
        # A local service's own log says what it is loading.
        if reason and reason["message"] != self.told_reason and not self.client.is_local:
            self.told_reason = reason["message"]
            print_status(one_line(f"Waiting: {reason['message']}"))
