"""The /v1/workers route."""

from typing import Literal

from fastapi import APIRouter, Depends
from pydantic import BaseModel

from api.dependencies import ServiceDep, require_admin

router = APIRouter(prefix="/v1/workers", tags=["Operating"], dependencies=[Depends(require_admin)])


class WorkerObject(BaseModel):
    id: str
    object: Literal["worker"] = "worker"
    model: str
    slots: int
    running: int
    kv_use: float
    unready_reason: str | None = None
    source: str | None = None
    revision: str | None = None
    fingerprint: str | None = None


class WorkerList(BaseModel):
    object: Literal["list"] = "list"
    data: list[WorkerObject]


@router.get("")
def list_workers(service: ServiceDep) -> WorkerList:
    """List the workers with a recent heartbeat. This needs an admin key if any key exists."""
    return WorkerList(data=[WorkerObject(**worker._asdict()) for worker in service.fleet.workers()])
