"""Creates or resumes the batch of a `headrace run`, waits for its end, and writes the output."""

import math
import tempfile
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from headrace.client import NotFoundError, ServiceClient
from headrace.run.display import ProgressBar
from headrace.run.input_file import InputFile
from headrace.run.retry import merge_results
from headrace.run.state import RunState, atomic_write
from jobs.model.api_requests import NO_DEADLINE
from jobs.model.batch import BatchStatus
from jobs.model.errors import ConfigurationError, DiskFull, Outage, Unavailable
from jobs.model.job import Json

POLL_SECONDS = 1.0


def require_model(model: str | None, known: Collection[str]) -> None:
    if model and model not in known:
        raise ConfigurationError(f"The service has no model {model}; it has {list(known)}")


@dataclass
class BatchRun:
    input: InputFile
    output: Path
    endpoint: str
    model: str | None
    state: RunState
    disk_wait_seconds: float  # The run waits this long for room on the service's full disk.
    is_retry: bool = False  # A retry's results are merged into the output that exists.
    has_results: bool = False
    # This stays None until the batch has ended and its output, if any, has been written.
    batch: Json | None = None

    def run_to_end(self, client: ServiceClient, stopping: threading.Event) -> None:
        """Create or resume the batch, and poll it until it ends or `stopping` is set."""
        try:
            batch = self._find_batch(client) or self._create_batch(client)
        except NotFoundError as error:
            if not self.state.file_id and not self.state.batch_id:
                raise
            raise ConfigurationError(
                f"The service no longer has this run; delete {self.state.folder} to start again"
            ) from error
        except Unavailable:
            # A local service stops together with the run, so this error is expected at shutdown.
            if stopping.is_set():
                return
            raise
        self._follow(client, batch, stopping)

    def _follow(self, client: ServiceClient, batch: Json, stopping: threading.Event) -> None:
        outage, give_up_at = Outage("The run"), math.inf
        with ProgressBar() as bar:
            while self.batch is None and not stopping.is_set():
                disk_full = None
                with outage:
                    self.has_results = batch["request_counts"]["completed"] > 0
                    bar.show(batch["request_counts"])
                    try:
                        batch = self._advance(client, batch)
                    except DiskFull as error:
                        disk_full = error
                        raise
                if disk_full and time.monotonic() >= give_up_at:
                    raise disk_full
                limit = time.monotonic() + self.disk_wait_seconds
                give_up_at = min(give_up_at, limit) if disk_full else math.inf
                if outage.ongoing:
                    stopping.wait(POLL_SECONDS)

    def _advance(self, client: ServiceClient, batch: Json) -> Json:
        """Download the batch if it has ended, or else wait a moment for news of it."""
        if BatchStatus(batch["status"]).has_ended:
            self._download(client, batch)
            return batch
        latest = client.batch(batch["id"], wait=POLL_SECONDS)
        # Workers claim nothing while the disk is full, and the batch does not say why it stalls.
        if all(latest[key] == batch[key] for key in ("status", "request_counts")):
            client.check_disk()
        return latest

    def _find_batch(self, client: ServiceClient) -> Json | None:
        return client.batch(self.state.batch_id) if self.state.batch_id else None

    def _create_batch(self, client: ServiceClient) -> Json:
        # Listing the models also reveals a wrong --url before the file is uploaded.
        require_model(self.model, client.catalog().names)
        key = self.state.idempotency_key()
        if (file_id := self.state.file_id) is None:
            name = Path(self.input.name).name.encode(errors="replace").decode()
            # The same lines may be compressed to other bytes next time, which the key would refuse.
            file_key = None if self.input.is_gzip else key
            self.state.file_id = file_id = client.upload(name, self.input.as_given(), file_key)
        request = {"input_file_id": file_id, "endpoint": self.endpoint, "model": self.model}
        batch = client.create_batch(request | {"completion_window": NO_DEADLINE}, key)
        self.state.batch_id = batch["id"]
        return batch

    def _download(self, client: ServiceClient, batch: Json) -> None:
        if batch["status"] != BatchStatus.FAILED:
            with atomic_write(self.output, self.state.folder) as file:
                if self.is_retry:
                    with tempfile.TemporaryFile(dir=self.state.folder) as retried:
                        client.download_results(batch, retried)
                        retried.seek(0)
                        file.writelines(merge_results(self.output, retried))
                else:
                    client.download_results(batch, file)
        self.batch = batch
