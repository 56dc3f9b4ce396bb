"""Creates, retries, changes and cancels batches for a client."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.db.database import Database, now, precise_now
from jobs.db.records import IdempotencyKey, Records
from jobs.db.tables.batches import BATCH, batches
from jobs.db.tables.files import FILE, files
from jobs.messaging.signals import BacklogChanged, SignalBus, TasksDue
from jobs.model.api_requests import BatchChanges, BatchRequest, RetryRequest, window_seconds
from jobs.model.batch import Batch, BatchStatus
from jobs.model.catalog import Catalog
from jobs.model.errors import Refusal
from jobs.model.estimate import BYTES_PER_TOKEN
from jobs.model.job import Priority
from jobs.policies.order import Order
from jobs.policies.quota import TenantQuota

# A batch's lines are stored again as jobs. A job's other columns and indexes take this much.
JOB_OVERHEAD_BYTES = 400
SIZE_AS_JOBS = sa.select(
    sa.func.coalesce(files.c.expanded_size, files.c.size)
    + sa.func.coalesce(files.c.min_lines, 0) * JOB_OVERHEAD_BYTES
).where(files.c.id == sa.bindparam("id"))


class Creator(NamedTuple):
    """The tenant that creates a batch, and the context of its HTTP request."""

    tenant: str
    quota: TenantQuota
    catalog: Catalog
    key: IdempotencyKey | None


class BatchStore:
    def __init__(
        self, database: Database, signals: SignalBus, order: Order = Order.ARRIVAL
    ) -> None:
        self._order = order
        self._database = database
        self._signals = signals
        self._files = Records(database, FILE)
        self._records = Records(database, BATCH)
        self.get = self._records.get
        self.newest = self._records.page
        self.replay = self._records.replay

    def create(self, creator: Creator, request: BatchRequest) -> Batch:
        file = self._files.get(creator.tenant, request.input_file_id, "input_file_id")
        if file.batch_id:
            raise Refusal(
                "This file is the output of a batch. To run its failures again, retry that batch.",
                code="invalid_value",
                param="input_file_id",
            )
        with self._database.read() as connection:
            size = connection.scalar(SIZE_AS_JOBS, {"id": file.id})
        self._database.space.require_room(size or 0)
        expiry = request.output_expires_after
        size_penalty = self._order.size_penalty(file.size // BYTES_PER_TOKEN)
        return self._insert(
            creator, request, size_penalty, output_seconds=expiry and expiry.seconds
        )

    def retry(self, creator: Creator, batch_id: str, changes: RetryRequest) -> Batch:
        """Create a batch that runs the unsuccessful lines of an ended batch again.

        With `changes.max_tokens`, it also runs the lines whose answers were cut off.
        """
        original = self.get(creator.tenant, batch_id)
        if reason := self._why_not_retryable(original, changes.max_tokens):
            raise Refusal(reason, code="batch_not_retryable", status=409)
        share = original.lines_to_retry(changes.max_tokens) / original.total
        size = original.bytes_read + original.total * JOB_OVERHEAD_BYTES
        self._database.space.require_room(round(share * size))
        inherited = {
            "input_file_id": original.input_file_id,
            "endpoint": original.endpoint,
            "completion_window": original.completion_window,
            "priority": creator.quota.priority(None, original.priority).label,
            "cache": original.cache,
            "model": original.model_override,
            "fallback_models": original.fallback_models,
            "fallback_after": original.fallback_after,
            "webhook_url": original.webhook_url,
            "metadata": original.metadata,
        }
        given = changes.model_dump(exclude_none=True, exclude={"max_tokens"})
        request = BatchRequest.read(inherited | given)
        size_penalty = (original.place - original.created_at) * share
        return self._insert(
            creator,
            request,
            size_penalty,
            retry_of=original.id,
            retry_max_tokens=changes.max_tokens,
            output_seconds=original.output_seconds,
        )

    def change(
        self, tenant: str, batch_id: str, changes: BatchChanges, quota: TenantQuota
    ) -> Batch:
        """Change a batch's priority or deadline, or pause or resume the batch.

        Only the batch's row is updated. The dispatcher later recalls the lines on the broker that a
        pause or a new priority affects.
        """
        values: dict[str, Any] = changes.model_dump(exclude_none=True)
        if changes.priority:
            values["priority"] = quota.priority(changes.priority, Priority.LOW).value
        if changes.paused:
            values["paused_at"] = sa.func.coalesce(batches.c.paused_at, now())
        elif changes.paused is not None:
            pause_seconds = sa.func.coalesce(now() - batches.c.paused_at, 0)
            values.update(paused_at=None, waiting_since=batches.c.waiting_since + pause_seconds)
        may_change = lifecycle.IS_OPEN & _has_not_passed(batches.c.expires_at)
        update = batches.update().where(BATCH.with_id(tenant, batch_id), may_change)
        if changes.completion_window:
            seconds = window_seconds(changes.completion_window)
            deadline = sa.null() if seconds is None else batches.c.created_at + seconds
            due_at = sa.case((batches.c.validated_at.is_(None), batches.c.due_at), else_=deadline)
            values.update(expires_at=deadline, due_at=due_at)
            update = update if seconds is None else update.where(_has_not_passed(deadline))
        with self._database.write() as connection:
            has_changed = not values or connection.execute(update.values(values)).rowcount
            is_open = connection.scalar(
                sa.select(may_change).where(BATCH.with_id(tenant, batch_id))
            )
        batch = self.get(tenant, batch_id)
        if not is_open:
            message = "The batch has ended, been cancelled or passed its deadline."
            raise Refusal(message, code="batch_not_changeable", status=409)
        if not has_changed:
            message = "completion_window counts from the batch's creation, and would be over."
            raise Refusal(message, code="invalid_value", param="completion_window")
        self._signals.send(BacklogChanged())
        return batch

    def cancel(self, tenant: str, batch_id: str) -> Batch:
        with self._database.write() as connection:
            lifecycle.cancel(connection, BATCH.with_id(tenant, batch_id))
        batch = self.get(tenant, batch_id)
        self._signals.send(TasksDue())
        return batch

    def _why_not_retryable(self, batch: Batch, max_tokens: int | None) -> str | None:
        if not batch.status.has_ended:
            return f"The batch is {batch.status}; wait for it to end, or cancel it."
        if batch.status == BatchStatus.FAILED:
            return "The batch's file is not valid; mend it and create a new batch."
        if max_tokens and batch.whole_summary is None:
            return "The batch ran on an earlier release, which did not mark its cut-off lines."
        if not batch.lines_to_retry(max_tokens):
            hint = " To run the cut-off lines again, give max_tokens." if batch.num_cut_off else ""
            return f"Every line of the batch succeeded.{hint}"
        output_file_id = batch.output_file_id if max_tokens and batch.num_cut_off else None
        for name, file_id in {"error": batch.error_file_id, "output": output_file_id}.items():
            try:
                if file_id:
                    self._files.get(batch.tenant, file_id)
            except Refusal:
                return f"The batch's {name} file is gone, and its lines with it."
        return None

    def _insert(
        self, creator: Creator, request: BatchRequest, size_penalty: float, **columns: Any
    ) -> Batch:
        tenant, quota, catalog, key = creator
        seconds = window_seconds(request.completion_window)
        override = None if request.model is None else catalog.resolve(request.model, "model")
        fallbacks = [catalog.resolve(name, "fallback_models") for name in request.fallback_models]
        batch = self._records.create(
            tenant,
            key,
            endpoint=request.endpoint,
            input_file_id=request.input_file_id,
            model_override=override,
            default_model=catalog.default_for(request.endpoint),
            fallback_models=list(dict.fromkeys(fallbacks)),
            fallback_after=request.fallback_after,
            priority=quota.priority(request.priority, Priority.LOW).value,
            place=precise_now() + size_penalty,
            cache=request.cache,
            status=BatchStatus.VALIDATING,
            completion_window=request.completion_window,
            expires_at=None if seconds is None else now() + seconds,
            due_at=now(),
            webhook_url=request.webhook_url,
            errors=[],
            metadata=request.metadata,
            **columns,
        )
        self._signals.send(TasksDue())
        return batch


def _has_not_passed(deadline: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    return deadline.is_(None) | (deadline > now())
