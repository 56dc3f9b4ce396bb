"""The routes under /v1/models."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from api.dependencies import ServiceDep
from jobs.model.api_requests import ENDPOINTS
from jobs.model.errors import Refusal

router = APIRouter(prefix="/v1/models", tags=["Models"])


class ModelObject(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "headrace"
    upstream: bool = False
    default_for: list[str]  # A request to these endpoints that names no model gets this one.


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelObject]


@router.get("")
def list_models(service: ServiceDep) -> ModelList:
    """List the models that jobs may name, whether or not a worker serves them at present."""
    catalog = service.catalog()
    data = [
        ModelObject(
            id=model.name,
            created=int(model.created_at),
            upstream=model.is_upstream,
            default_for=[path for path in ENDPOINTS if catalog.default_for(path) == model.name],
        )
        for model in service.fleet.models()
    ]
    return ModelList(data=data)


@router.get("/{name:path}")
def get_model(service: ServiceDep, name: str) -> ModelObject:
    for model in list_models(service).data:
        if model.id == name:
            return model
    raise Refusal("There is no such model.", code="model_not_found", param="model", status=404)
