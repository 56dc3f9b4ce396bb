"""The routes under /v1/queues."""

from dataclasses import replace

from fastapi import APIRouter, Depends

from api.dependencies import Service, ServiceDep, require_admin
from api.json_body import JsonBody, request_body_docs
from jobs.model.api_requests import QueueChoice
from jobs.model.job import Json, Priority
from jobs.monitoring.snapshot import Snapshot, read_snapshot
from jobs.queue.pauses import set_paused
from jobs.queue.waits import read_wait_reasons

router = APIRouter(prefix="/v1/queues", tags=["Operating"], dependencies=[Depends(require_admin)])

PAUSE_DOCS = request_body_docs(QueueChoice, {"priority": "low"})


@router.get("")
def list_queues(service: ServiceDep) -> Snapshot:
    """Return the latest queue and model statistics. This needs an admin key if any key exists."""
    snapshot = read_snapshot(service.database)
    with service.database.read() as connection:
        reasons = read_wait_reasons(connection, with_caps=False)
    for queue in snapshot.data:
        key = queue.model, Priority.named(queue.priority)
        queue.paused, queue.wait_reason = key in reasons.paused, reasons.of_queue(*key)
        if queue.wait_reason and queue.wait_reason.code == "not_loaded" and not queue.depth:
            queue.wait_reason = None
    return snapshot


@router.post("/pause", openapi_extra=PAUSE_DOCS)
def pause_queues(service: ServiceDep, payload: JsonBody) -> Snapshot:
    """Stop starting jobs from the chosen queues. New jobs are accepted, and running jobs finish."""
    return _set_paused(service, payload, paused=True)


@router.post("/resume", openapi_extra=PAUSE_DOCS)
def resume_queues(service: ServiceDep, payload: JsonBody) -> Snapshot:
    return _set_paused(service, payload, paused=False)


def _set_paused(service: Service, payload: Json, *, paused: bool) -> Snapshot:
    selection = QueueChoice.read(payload)
    # A route has no queues. A model that takes no new jobs keeps them until they are empty.
    catalog, listed = service.catalog(), read_snapshot(service.database).models
    names = sorted({*catalog.names, *(each.model for each in listed)})
    model = replace(catalog, names=names, routed={}).resolve(selection.model, "model")
    set_paused(service.database, service.signals, model, selection.priorities, paused=paused)
    return list_queues(service)
