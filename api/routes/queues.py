"""/v1/queues"""

from fastapi import APIRouter, Depends

from api.dependencies import Service, TheService, require_admin
from api.json_body import JsonBody, documented
from jobs.model.api_requests import QueueChoice
from jobs.model.job import Json, Priority
from jobs.monitoring.snapshot import Snapshot, read_snapshot
from jobs.queue.pauses import paused_queues, set_paused

router = APIRouter(prefix="/v1/queues", tags=["Operating"], dependencies=[Depends(require_admin)])

CHOICE = documented(QueueChoice, {"priority": "low"})


@router.get("")
def list_queues(service: TheService) -> Snapshot:
    """Each queue and each model, as of the last survey. It needs an admin key."""
    findings = read_snapshot(service.database)
    with service.database.read() as connection:
        paused = paused_queues(connection)
    for queue in findings.data:
        queue.paused = (queue.model, Priority.named(queue.priority)) in paused
    return findings


@router.post("/pause", openapi_extra=CHOICE)
def pause_queues(service: TheService, given: JsonBody) -> Snapshot:
    """No more of their jobs start. They go on accepting, and what runs is left to end."""
    return _change(service, given, paused=True)


@router.post("/resume", openapi_extra=CHOICE)
def resume_queues(service: TheService, given: JsonBody) -> Snapshot:
    return _change(service, given, paused=False)


def _change(service: Service, given: Json, *, paused: bool) -> Snapshot:
    choice = QueueChoice.read(given)
    model = service.catalog().resolve(choice.model, "model")
    set_paused(service.database, service.signals, model, choice.priorities, paused=paused)
    return list_queues(service)
