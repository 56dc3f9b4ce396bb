"""Serves the page's files, and tells it who is looking."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse

from api.dependencies import Bearer, TheService, identify
from jobs.model.errors import Refusal
from jobs.model.job import Json

router = APIRouter(include_in_schema=False)

FILES = {file.name: file for file in Path(__file__).with_name("static").iterdir()}
POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'"),
    *("connect-src 'self'", "base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"),
    "require-trusted-types-for 'script'",  # so that no string can ever be parsed as markup
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> FileResponse:
    return await static_file("index.html")


@router.get("/dashboard/viewer")
def viewer(service: TheService, request: Request, bearer: Bearer) -> Json:
    """A missing key is no error here, since the page has yet to ask for one."""
    try:
        caller = identify(service, request, bearer)
    except Refusal as refusal:
        return {"needs_key": refusal.status == 401, "refusal": refusal.message}
    return {"tenant": caller.tenant, "is_admin": caller.is_admin}


@router.get("/dashboard/static/{name}")
async def static_file(name: str) -> FileResponse:
    if name not in FILES:
        raise HTTPException(404)
    return FileResponse(FILES[name], headers=HEADERS)
