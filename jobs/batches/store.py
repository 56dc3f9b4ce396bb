"""What a client does with batches."""

from typing import Any

from jobs.batches.batch import Batch, BatchStatus
from jobs.batches.request import BatchRequest, RetryRequest, window_seconds
from jobs.batches.tables import BATCH, batches
from jobs.database import Database, now
from jobs.errors import Refusal
from jobs.files.tables import FILE
from jobs.fleet import Catalog
from jobs.job import Priority
from jobs.records import Key, Records
from jobs.signals import Signals, Topic


class BatchStore:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals
        self._files = Records(database, FILE)
        self._records = Records(database, BATCH)
        self.get = self._records.get
        self.newest = self._records.page
        self.replay = self._records.replay

    def create(
        self, tenant: str, request: BatchRequest, catalog: Catalog, key: Key | None
    ) -> Batch:
        if self._files.get(tenant, request.input_file_id, "input_file_id").batch_id:
            raise Refusal(
                "This file is the output of a batch. To run its failures again, retry that batch.",
                code="invalid_value",
                param="input_file_id",
            )
        expiry = request.output_expires_after
        return self._start(tenant, request, catalog, key, output_seconds=expiry and expiry.seconds)

    def retry(
        self, tenant: str, batch_id: str, changes: RetryRequest, catalog: Catalog, key: Key | None
    ) -> Batch:
        first = self.get(tenant, batch_id)
        if hindrance := self._why_no_retry(first):
            raise Refusal(hindrance, code="batch_not_retryable", status=409)
        inherited = {
            "input_file_id": first.input_file_id,
            "endpoint": first.endpoint,
            "completion_window": first.completion_window,
            "priority": first.priority.label,
            "model": first.model_override,
            "webhook_url": first.webhook_url,
            "metadata": first.metadata,
        }
        request = BatchRequest.read(inherited | changes.model_dump(exclude_none=True))
        return self._start(
            tenant, request, catalog, key, retry_of=first.id, output_seconds=first.output_seconds
        )

    def cancel(self, tenant: str, batch_id: str) -> Batch:
        """No more lines are released from here on. A background task ends those that remain."""
        is_open = batches.c.status.in_((BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS))
        update = batches.update().where(BATCH.the(tenant, batch_id), is_open)
        with self._database.write() as connection:
            connection.execute(
                update.values(status=BatchStatus.CANCELLING, cancelling_at=now(), due_at=now())
            )
        batch = self.get(tenant, batch_id)
        self._signals.send(Topic.DUE)
        return batch

    def _why_no_retry(self, batch: Batch) -> str | None:
        if not batch.status.has_ended:
            return f"The batch is {batch.status}; wait for it to end, or cancel it."
        if batch.status == BatchStatus.FAILED:
            return "The batch's file is not valid; mend it and create a new batch."
        if batch.error_file_id is None:
            return "Every line of the batch succeeded."
        try:
            self._files.get(batch.tenant, batch.error_file_id)
        except Refusal:
            return "The batch's error file is gone, and its lines with it."
        return None

    def _start(
        self, tenant: str, request: BatchRequest, catalog: Catalog, key: Key | None, **more: Any
    ) -> Batch:
        seconds = window_seconds(request.completion_window)
        override = None if request.model is None else catalog.resolve(request.model, "model")
        batch = self._records.create(
            tenant,
            key,
            endpoint=request.endpoint,
            input_file_id=request.input_file_id,
            model_override=override,
            default_model=catalog.default,
            priority=Priority[request.priority.upper()].value,
            status=BatchStatus.VALIDATING,
            completion_window=request.completion_window,
            expires_at=None if seconds is None else now() + seconds,
            due_at=now(),
            webhook_url=request.webhook_url,
            errors=[],
            metadata=request.metadata,
            **more,
        )
        self._signals.send(Topic.DUE)
        return batch
