"""Probes for load balancers and orchestrators."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from api.dependencies import ServiceDep
from api.errors import service_unavailable
from jobs.db.space import DISK_IS_FULL
from jobs.queue.fleet import RELOADING, STILL_LOADING

router = APIRouter(tags=["Health"])


@router.get("/healthz")
async def is_alive() -> JSONResponse:
    """Return 200 as long as the API process is running."""
    return JSONResponse({"status": "ok"})


@router.get("/readyz")
def is_ready(service: ServiceDep) -> JSONResponse:
    """Return 200 if the database is up and has room and, under `serve`, each model can run."""
    service.database.ping()
    if not service.database.space.has_room():
        return service_unavailable("disk_full", DISK_IS_FULL)
    if reason := service.unready_reason():
        code = "model_loading" if reason in (STILL_LOADING, RELOADING) else "upstream_unavailable"
        return service_unavailable(code, f"{reason} Jobs are accepted meanwhile.")
    return JSONResponse({"status": "ok"})
