"""The routes under /v1/files."""

from typing import Annotated, Literal, Self

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from api.byte_range import UnsatisfiableRange, requested_span
from api.dependencies import IdempotencyKeyHeader, ServiceDep, TenantDep
from api.errors import error_response
from api.multipart import FileForm
from api.pagination import Page, page_response, whole_seconds
from jobs.db.tables.files import CHUNK_BYTES, File
from jobs.model.api_requests import UploadRequest

router = APIRouter(prefix="/v1/files", tags=["Files"])

FORM_SCHEMA = {
    "type": "object",
    "required": ["purpose", "file"],
    "properties": {
        "purpose": {"type": "string", "enum": ["batch"]},
        "file": {"type": "string", "format": "binary"},
    },
}


class FileObject(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"

    @classmethod
    def of(cls, file: File) -> Self:
        return cls(
            id=file.id,
            bytes=file.size,
            created_at=int(file.created_at),
            expires_at=whole_seconds(file.expires_at),
            filename=file.filename,
            purpose="batch_output" if file.batch_id else "batch",
        )


class DeletedFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: Literal[True] = True


@router.post(
    "", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": FORM_SCHEMA}}}}
)
async def upload_file(
    service: ServiceDep, tenant: TenantDep, request: Request, key: IdempotencyKeyHeader = None
) -> FileObject:
    """Upload a batch's input file, plain or gzip. It is stored durably before the response."""
    form = FileForm(request, service.limits.max_file_bytes)
    upload = await run_in_threadpool(service.files.begin_upload, tenant, form.min_bytes)
    try:
        async for chunk in form.chunks(CHUNK_BYTES):
            # If the form sent `purpose` before the file, reject a wrong value without storing more.
            if "purpose" in form.fields:
                UploadRequest.read({"purpose": form.fields["purpose"]})
            await run_in_threadpool(upload.append, chunk)
        fields = UploadRequest.read(form.fields)
        file = await run_in_threadpool(upload.finish, form.filename, fields, service.limits, key)
        return FileObject.of(file)
    except BaseException:
        await run_in_threadpool(upload.discard)
        raise


@router.get("", response_model=Page[FileObject])
def list_files(
    service: ServiceDep,
    tenant: TenantDep,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    after: str | None = None,
    purpose: str | None = None,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    found = service.files.page(tenant, limit + 1, after, purpose, oldest_first=order == "asc")
    return page_response(map(FileObject.of, found), limit)


@router.get("/{file_id}")
def get_file(service: ServiceDep, tenant: TenantDep, file_id: str) -> FileObject:
    return FileObject.of(service.files.get(tenant, file_id))


@router.get("/{file_id}/content")
def download_file(
    service: ServiceDep,
    tenant: TenantDep,
    file_id: str,
    range_header: Annotated[str | None, Header(alias="Range")] = None,
    if_range: Annotated[str | None, Header(alias="If-Range")] = None,
) -> Response:
    """Return a file's content or, with status 206, the one range of bytes that `Range` names."""
    file = service.files.get(tenant, file_id)
    # A file's content never changes, so its id is a strong validator.
    headers = {"Accept-Ranges": "bytes", "ETag": f'"{file.id}"'}
    is_same_file = if_range in (None, headers["ETag"])
    try:
        span = requested_span(range_header, file.size) if range_header and is_same_file else None
    except UnsatisfiableRange:
        message = f"The range has none of the file's {file.size:,} bytes."
        headers["Content-Range"] = f"bytes */{file.size}"
        return error_response(416, "range_not_satisfiable", message, "Range", headers)
    if span:
        status = 206
        headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{file.size}"
    else:
        status, span = 200, range(file.size)
    # Content-Length lets the client tell an interrupted download from a complete file.
    headers["Content-Length"] = str(len(span))
    content = service.files.content(file, span)
    return StreamingResponse(content, status, headers, "application/octet-stream")


@router.delete("/{file_id}")
def delete_file(service: ServiceDep, tenant: TenantDep, file_id: str) -> DeletedFile:
    """Delete a file.

    A batch keeps running if its input file is deleted. If an output or error file is deleted, the
    jobs whose results it holds are erased soon afterwards.
    """
    service.files.delete(tenant, file_id)
    return DeletedFile(id=file_id)
