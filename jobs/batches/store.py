"""Creates, retries, changes and cancels batches for a client."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.batches.line_moves import begin_move
from jobs.batches.pins import keep_pinned_models, pins_for_retry
from jobs.db.database import Database, has_not_passed, now, precise_now
from jobs.db.records import Condition, IdempotencyKey, Records
from jobs.db.tables.batches import BATCH, batches, sub_batches
from jobs.db.tables.files import FILE, files
from jobs.db.tables.fleet import models
from jobs.messaging.signals import BacklogChanged, SignalBus, TasksDue
from jobs.model.api_requests import BatchChanges, BatchRequest, RetryRequest, window_seconds
from jobs.model.batch import Batch, BatchStatus
from jobs.model.catalog import Catalog, ModelKind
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
WITH_SUCCESSOR = sa.select(models.c.name).where(models.c.successor.is_not(None))


class Creator(NamedTuple):
    """The tenant that creates a batch, and the context of its HTTP request."""

    tenant: str
    quota: TenantQuota
    catalog: Catalog
    key: IdempotencyKey | None


class BatchFilter(NamedTuple):
    status: BatchStatus | None = None
    model: str | None = None
    search: str | None = None  # This is any part of an id.

    def conditions(self) -> Iterator[Condition]:
        if self.status:
            yield batches.c.status == self.status
        if self.model:
            yield batches.c.model == self.model
        if self.search:
            yield batches.c.id.contains(self.search, autoescape=True)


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
        self.replay = self._records.replay

    def newest(
        self, tenant: str, limit: int, after: str | None, wanted: BatchFilter
    ) -> Iterator[Batch]:
        return self._records.page(tenant, limit, after, *wanted.conditions())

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
        served = creator.catalog.names
        inherited = {
            "input_file_id": original.input_file_id,
            "endpoint": original.endpoint,
            "completion_window": original.completion_window,
            "priority": creator.quota.priority(None, original.priority).label,
            "cache": original.cache,
            "model": original.model_override,
            "pin_weights": original.pin_weights,
            "fallback_models": [model for model in original.fallback_models if model in served],
            "fallback_after": original.fallback_after,
            "webhook_url": original.webhook_url,
            "metadata": original.metadata,
        }
        given = changes.model_dump(exclude_none=True, exclude={"max_tokens"})
        request = BatchRequest.read(inherited | given)
        catalog, pins = self._catalog_for_retry(creator.catalog, original), {}
        if request.pin_weights:
            with self._database.read() as connection:
                pins = pins_for_retry(connection, original, changes.model)
            catalog = keep_pinned_models(catalog, original, pins)
        if request.model is None:
            _refuse_if_model_has_gone(original, catalog)
        return self._insert(
            creator._replace(catalog=catalog),
            request,
            (original.place - original.created_at) * share,
            carried_pins=pins,
            retry_of=original.id,
            retry_max_tokens=changes.max_tokens,
            output_seconds=original.output_seconds,
        )

    def change(
        self,
        tenant: str,
        batch_id: str,
        changes: BatchChanges,
        quota: TenantQuota,
        catalog: Catalog,
    ) -> Batch:
        """Change a batch's priority, deadline, model or pin, or pause or resume the batch.

        No line is updated here. The dispatcher later recalls the lines on the broker that the
        change affects, and moves the lines to a new model.
        """
        before = self.get(tenant, batch_id)
        values: dict[str, Any] = changes.model_dump(exclude_none=True)
        if changes.pin_weights:
            _refuse_pin_with_fallback(before.fallback_models)
        elif changes.pin_weights is False:
            values["carried_pins"] = {}
        if changes.model is not None:
            values["model"] = values["model_override"] = _new_model(before, changes.model, catalog)
        if changes.priority:
            values["priority"] = quota.priority(changes.priority, Priority.LOW).value
        if changes.paused:
            values["paused_at"] = sa.func.coalesce(batches.c.paused_at, now())
        elif changes.paused is not None:
            pause_seconds = sa.func.coalesce(now() - batches.c.paused_at, 0)
            values.update(paused_at=None, waiting_since=batches.c.waiting_since + pause_seconds)
        may_change = lifecycle.IS_OPEN & has_not_passed(batches.c.expires_at)
        update = batches.update().where(BATCH.with_id(tenant, batch_id), may_change)
        if changes.completion_window:
            seconds = window_seconds(changes.completion_window)
            deadline = sa.null() if seconds is None else batches.c.created_at + seconds
            due_at = sa.case((batches.c.validated_at.is_(None), batches.c.due_at), else_=deadline)
            values.update(expires_at=deadline, due_at=due_at)
            update = update if seconds is None else update.where(has_not_passed(deadline))
        with self._database.write() as connection:
            has_changed = not values or connection.execute(update.values(values)).rowcount
            if has_changed:
                _change_sub_batches(connection, before, values)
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

    def _catalog_for_retry(self, current: Catalog, original: Batch) -> Catalog:
        """Let a retry's lines go where the original's did, even by way of a retired model."""
        with self._database.read() as connection:
            names = [*current.names, *connection.scalars(WITH_SUCCESSOR)]
        default = current.default_for(original.endpoint)
        if default is None and original.default_model in names:
            default = original.default_model
        return replace(current, names=names, default=default, default_by_kind={})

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
        if request.model is not None:
            catalog.resolve(request.model, "model")
        if request.pin_weights:
            _refuse_pin_with_fallback(request.fallback_models)
        fallbacks = [catalog.resolve(name, "fallback_models") for name in request.fallback_models]
        batch = self._records.create(
            tenant,
            key,
            endpoint=request.endpoint,
            input_file_id=request.input_file_id,
            model_override=request.model,
            routed=catalog.routed,
            pin_weights=request.pin_weights,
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


def _new_model(batch: Batch, requested: str, catalog: Catalog) -> str:
    """Return the model to which a batch may move, or raise Refusal."""
    model = catalog.resolve(requested, "model")
    if batch.status == BatchStatus.VALIDATING:
        message = "The batch is still being validated. Move it once that has finished."
        raise Refusal(message, code="batch_not_changeable", param="model", status=409)
    if (kind := catalog.kinds.get(model)) not in (None, ModelKind.needed_by(batch.endpoint)):
        message = f"{model} is a model of the kind {kind}, and cannot answer {batch.endpoint}."
        raise Refusal(message, code="invalid_value", param="model")
    return model


def _change_sub_batches(connection: sa.Connection, batch: Batch, values: dict[str, Any]) -> None:
    if model := values.get("model"):
        # A model that is only a fallback stays one.
        fallbacks = set(batch.fallback_models) - {batch.model} if batch.model else set()
        is_leaving = sub_batches.c.model.not_in(fallbacks) | sub_batches.c.moving_to.is_not(None)
        begin_move(connection, batch.id, is_leaving, model)
    if values.get("pin_weights") is False:
        connection.execute(sub_batches.update().filter_by(batch_id=batch.id).values(pin=None))


def _refuse_if_model_has_gone(original: Batch, catalog: Catalog) -> None:
    """Refuse a retry whose lines would all fail. A default or a route may lead them elsewhere."""
    indirect = original.default_model, *original.routed.values()
    if original.model not in (None, *indirect, *catalog.names, *catalog.routed):
        message = f"The batch's model {original.model} is no longer served. Give the retry a model."
        raise Refusal(message, code="model_not_found", param="model", status=404)


def _refuse_pin_with_fallback(fallback_models: list[str]) -> None:
    if fallback_models:
        message = "A batch with fallback_models cannot be pinned to one model's weights."
        raise Refusal(message, code="invalid_value", param="pin_weights")
