"""Creates or resumes the batch of a `headrace run`, waits for its end, and writes the output."""

import threading
from dataclasses import dataclass
from pathlib import Path

from headrace.client import NotFoundError, ServiceClient
from headrace.run.display import ProgressBar
from headrace.run.input_file import InputFile
from headrace.run.retry import merge_results
from headrace.run.state import RunState, atomic_write
from jobs.model.api_requests import NO_DEADLINE
from jobs.model.batch import BatchStatus
from jobs.model.errors import ConfigurationError, Outage, Unavailable
from jobs.model.job import Json

POLL_SECONDS = 1.0


@dataclass
class BatchRun:
    input: InputFile
    output: Path
    endpoint: str
    model: str | None
    state: RunState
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
        outage = Outage("The run")
        with ProgressBar() as bar:
            while self.batch is None and not stopping.is_set():
                with outage:
                    self.has_results = batch["request_counts"]["completed"] > 0
                    bar.show(batch["request_counts"])
                    if BatchStatus(batch["status"]).has_ended:
                        self._download(client, batch)
                    else:
                        batch = client.batch(batch["id"], wait=POLL_SECONDS)
                if outage.ongoing:
                    stopping.wait(POLL_SECONDS)

    def _find_batch(self, client: ServiceClient) -> Json | None:
        return client.batch(self.state.batch_id) if self.state.batch_id else None

    def _create_batch(self, client: ServiceClient) -> Json:
        # Listing the models also reveals a wrong --url before the file is uploaded.
        known = client.models()
        if self.model and self.model not in known:
            raise ConfigurationError(f"The service has no model {self.model}; it has {known}")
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
            lines = (f"{line}\n".encode() for line in client.results(batch))
            with atomic_write(self.output, self.state.folder) as file:
                file.writelines(merge_results(self.output, lines) if self.is_retry else lines)
        self.batch = batch
