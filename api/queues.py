"""/v1/queues"""

from fastapi import APIRouter, Depends

from api.json_body import JsonBody, documented
from api.service import Service, TheService, require_admin
from jobs.job import Json, Priority
from jobs.monitoring.findings import Findings, read_findings
from jobs.pauses import QueueChoice, paused_queues, set_paused

router = APIRouter(prefix="/v1/queues", tags=["Operating"], dependencies=[Depends(require_admin)])

CHOICE = documented(QueueChoice, {"priority": "low"})


@router.get("")
def list_queues(service: TheService) -> Findings:
    """Each queue and each model, as of the last survey. It needs an admin key."""
    findings = read_findings(service.database)
    with service.database.read() as connection:
        paused = paused_queues(connection)
    for queue in findings.data:
        queue.paused = (queue.model, Priority.named(queue.priority)) in paused
    return findings


@router.post("/pause", openapi_extra=CHOICE)
def pause_queues(service: TheService, given: JsonBody) -> Findings:
    """No more of their jobs start. They go on accepting, and what runs is left to end."""
    return _change(service, given, paused=True)


@router.post("/resume", openapi_extra=CHOICE)
def resume_queues(service: TheService, given: JsonBody) -> Findings:
    return _change(service, given, paused=False)


def _change(service: Service, given: Json, *, paused: bool) -> Findings:
    choice = QueueChoice.read(given)
    model = service.catalog().resolve(choice.model, "model")
    set_paused(service.database, service.signals, model, choice.priorities, paused=paused)
    return list_queues(service)
