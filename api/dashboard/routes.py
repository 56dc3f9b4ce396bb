"""Serves the dashboard's files, and tells the dashboard who its user is."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse

from api.dependencies import BearerDep, ServiceDep, identify
from jobs.model.errors import Refusal
from jobs.model.job import Json

router = APIRouter(include_in_schema=False)

FILES = {file.name: file for file in Path(__file__).with_name("static").iterdir()}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The next two directives prevent XSS by forbidding strings in `innerHTML` and similar APIs.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def get_index() -> FileResponse:
    return await get_static_file("index.html")


@router.get("/dashboard/viewer")
def get_viewer(service: ServiceDep, request: Request, bearer: BearerDep) -> Json:
    """Return the tenant of the dashboard's user, or why authentication failed.

    A failure also has status 200. Its `needs_key` tells the dashboard to ask for an API key.
    """
    try:
        caller = identify(service, request, bearer)
    except Refusal as refusal:
        return {"needs_key": refusal.status == 401, "refusal": refusal.message}
    return {"tenant": caller.tenant, "is_admin": caller.is_admin}


@router.get("/dashboard/static/{name}")
async def get_static_file(name: str) -> FileResponse:
    if name not in FILES:
        raise HTTPException(404)
    return FileResponse(FILES[name], headers=HEADERS)
