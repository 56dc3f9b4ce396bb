"""The routes under /v1/models."""

from typing import Literal

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from api.dependencies import CallerDep, Service, ServiceDep, require_admin
from jobs.model.api_requests import ENDPOINTS
from jobs.model.errors import Refusal
from jobs.model.job import Priority
from jobs.policies.wait_reasons import WaitReason, WaitReasons
from jobs.queue.fleet import LiveWorker
from jobs.queue.retirement import count_unfinished, retire
from jobs.queue.waits import Waits

router = APIRouter(prefix="/v1/models", tags=["Models"])

ONLY_ADMINS = "Null without an admin key."
IF_AGREED = "Null unless the model's live workers agree on one."


class ModelObject(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "headrace"
    upstream: bool = False
    default_for: list[str] = Field(
        default=[], description="Requests to these endpoints need no model."
    )
    state: Literal["open", "dropped", "retired"] = Field(
        default="open",
        description="Only an open model takes new jobs. `serve` has left out a dropped one.",
    )
    shares: dict[str, float] | None = Field(
        default=None, description="Null unless the name is a route."
    )
    source: str | None = Field(default=None, description=f"{ONLY_ADMINS} {IF_AGREED}")
    revision: str | None = Field(default=None, description=IF_AGREED)
    fingerprint: str | None = Field(default=None, description=IF_AGREED)
    fingerprints: list[str] = Field(default=[], description="The weights of all its live workers.")
    workers: int | None = Field(
        default=None, description=f"The workers that are ready. {ONLY_ADMINS}"
    )
    backlog: int | None = Field(
        default=None, description="The unfinished jobs and lines. Null without `include_closed`."
    )
    wait_reason: WaitReason | None = None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelObject]


class DeletedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    deleted: Literal[True] = True
    pinned_batches: int = Field(description="These will wait, as `move_to` has other weights.")


@router.get("")
def list_models(service: ServiceDep, caller: CallerDep, include_closed: bool = False) -> ModelList:
    """List the models and routes that jobs may name, whether or not a worker serves them now.

    With `include_closed` and an admin key, count each model's backlog, and also list the models
    that take no new jobs but still have work.
    """
    waits, backlogs, batch_wait_reasons = Waits(service.database), {}, {}
    counts_work = caller.is_admin and include_closed
    if counts_work:
        batch_wait_reasons = waits.of_batches_by_model()
        with service.database.read() as connection:
            backlogs = {name: work.total for name, work in count_unfinished(connection).items()}
    # A model that has work but is not registered has been dropped.
    found = {name: ModelObject(id=name, created=0, state="dropped") for name in backlogs}
    found |= _registered(service)
    listed = [m for m in found.values() if m.state == "open" or m.id in backlogs]
    workers = service.fleet.workers()
    for model in listed:
        own = [worker for worker in workers if worker.model == model.id]
        _add_weights(model, own)
        if caller.is_admin:
            model.source = _only({worker.source for worker in own})
            model.workers = sum(worker.slots > 0 for worker in own)
            model.backlog = backlogs.get(model.id, 0) if counts_work else None
        model.wait_reason = _wait_reason(model, waits.reasons) or batch_wait_reasons.get(model.id)
    return ModelList(data=sorted(listed, key=lambda model: model.id))


@router.get("/{name:path}")
def get_model(service: ServiceDep, caller: CallerDep, name: str) -> ModelObject:
    for model in list_models(service, caller).data:
        if model.id == name:
            return model
    raise Refusal("There is no such model.", code="model_not_found", param="model", status=404)


@router.delete("/{name:path}", dependencies=[Depends(require_admin)])
def retire_model(
    service: ServiceDep, name: str, move_to: str | None = None, cancel: bool = False
) -> DeletedModel:
    """Retire a model. If it has work, give `move_to` or `cancel`. This needs an admin key."""
    pinned = retire(service.database, service.signals, name, successor=move_to, cancel=cancel)
    return DeletedModel(id=name, pinned_batches=pinned)


def _registered(service: Service) -> dict[str, ModelObject]:
    catalog = service.catalog()
    found = {
        model.name: ModelObject(
            id=model.name,
            created=int(model.created_at),
            upstream=model.is_upstream,
            default_for=[path for path in ENDPOINTS if catalog.default_for(path) == model.name],
            state="open" if model.retired_at is None else "retired",
        )
        for model in service.fleet.models()
    }
    # A route may have the name of a model, and then takes that model's new jobs.
    for route in service.routes.all():
        if route.name not in catalog.routed:
            continue
        model = found.setdefault(
            route.name, ModelObject(id=route.name, created=int(route.changed_at))
        )
        model.state, model.shares = "open", route.shares_among(catalog.names)
        model.upstream = model.shares.keys() <= catalog.upstream
    return found


def _add_weights(model: ModelObject, workers: list[LiveWorker]) -> None:
    model.fingerprints = sorted({worker.fingerprint for worker in workers if worker.fingerprint})
    model.fingerprint = _only({worker.fingerprint for worker in workers})
    model.revision = _only({worker.revision for worker in workers})


def _wait_reason(model: ModelObject, reasons: WaitReasons) -> WaitReason | None:
    names = model.shares or [model.id]
    found = (reasons.of_queue(name, priority) for name in names for priority in Priority)
    # A model that is swapped out holds nothing up while it has no work.
    return next((r for r in found if r and (r.code, model.backlog) != ("not_loaded", 0)), None)


def _only(values: set[str | None]) -> str | None:
    known = values - {None}
    return known.pop() if len(known) == 1 else None
