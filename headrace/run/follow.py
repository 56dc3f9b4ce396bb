"""Starts a run's batch or finds it again, waits for it, and writes its output."""

import threading
from dataclasses import dataclass
from pathlib import Path

from headrace.client import Missing, ServiceClient
from headrace.run.bookmark import Bookmark, replacing
from headrace.run.display import ProgressBar
from jobs.model.api_requests import NO_DEADLINE
from jobs.model.batch import BatchStatus
from jobs.model.errors import ConfigurationError, Outage, Unavailable
from jobs.model.job import Json

POLL_SECONDS = 1.0


@dataclass
class Run:
    input: Path
    output: Path
    endpoint: str
    model: str | None
    bookmark: Bookmark
    has_results: bool = False
    batch: Json | None = None  # once it has ended, and its output is written

    def follow(self, client: ServiceClient, stopping: threading.Event) -> None:
        try:
            batch, outage = self._find(client) or self._start(client), Outage("The run")
        except Unavailable:
            if stopping.is_set():  # and so has a service in this process
                return
            raise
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

    def _find(self, client: ServiceClient) -> Json | None:
        try:
            return client.batch(self.bookmark.batch_id) if self.bookmark.batch_id else None
        except Missing as error:
            raise ConfigurationError(
                f"The service no longer has this run; delete {self.bookmark.folder} to start again"
            ) from error

    def _start(self, client: ServiceClient) -> Json:
        known = client.models()  # and a wrong --url is found before the upload
        if self.model and self.model not in known:
            raise ConfigurationError(f"The service has no model {self.model}; it has {known}")
        key = self.bookmark.key()
        with self.input.open("rb") as file:
            file_id = client.upload(self.input.name.encode(errors="replace").decode(), file, key)
        request = {"input_file_id": file_id, "endpoint": self.endpoint, "model": self.model}
        batch = client.create_batch(request | {"completion_window": NO_DEADLINE}, key)
        self.bookmark.batch_id = batch["id"]
        return batch

    def _download(self, client: ServiceClient, batch: Json) -> None:
        if batch["status"] != BatchStatus.FAILED:
            with replacing(self.output, self.bookmark.folder) as file:
                file.writelines(f"{line}\n".encode() for line in client.results(batch))
        self.batch = batch
