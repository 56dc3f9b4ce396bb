"""Probes for load balancers and orchestrators."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from api.dependencies import TheService
from api.errors import try_later

router = APIRouter(tags=["Health"])


@router.get("/healthz")
async def is_alive() -> JSONResponse:
    """The process lives."""
    return JSONResponse({"status": "ok"})


@router.get("/readyz")
def is_ready(service: TheService) -> JSONResponse:
    """The database answers and, under `headrace serve`, the models are loaded."""
    service.database.ping()
    if not service.models_loaded():
        return try_later("model_loading", "A model is still loading. Jobs are accepted meanwhile.")
    return JSONResponse({"status": "ok"})
