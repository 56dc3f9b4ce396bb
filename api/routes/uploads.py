"""The routes under /v1/uploads, which receive a file in parts."""

from typing import Literal, Self

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from api.dependencies import IdempotencyKeyHeader, ServiceDep, TenantDep
from api.json_body import JsonBody, request_body_docs
from api.multipart import FileForm
from api.routes.files import FileObject
from jobs.db.records import IdempotencyKey
from jobs.db.tables.files import CHUNK_BYTES, File, MultipartUpload, UploadStatus
from jobs.model.api_requests import CompleteUploadRequest, MultipartUploadRequest

router = APIRouter(prefix="/v1/uploads", tags=["Uploads"])

EXAMPLE = {"purpose": "batch", "filename": "in.jsonl", "bytes": 1024, "mime_type": "text/jsonl"}
PART_FORM = {
    "type": "object",
    "required": ["data"],
    "properties": {"data": {"type": "string", "format": "binary"}},
}


class UploadObject(BaseModel):
    id: str
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch"] = "batch"
    status: UploadStatus
    file: FileObject | None

    @classmethod
    def of(cls, upload: MultipartUpload, file: File | None = None) -> Self:
        return cls(
            id=upload.id,
            bytes=upload.size,
            created_at=int(upload.created_at),
            expires_at=int(upload.expires_at),
            filename=upload.filename,
            status=upload.status,
            file=FileObject.of(file) if file else None,
        )


class PartObject(BaseModel):
    id: str
    object: Literal["upload.part"] = "upload.part"
    created_at: int
    upload_id: str


@router.post("", openapi_extra=request_body_docs(MultipartUploadRequest, EXAMPLE))
def create_upload(
    service: ServiceDep, tenant: TenantDep, payload: JsonBody, key: IdempotencyKeyHeader = None
) -> UploadObject:
    """Begin an upload, which expires unless it is completed within an hour."""
    request = MultipartUploadRequest.read(payload)
    return UploadObject.of(
        service.uploads.create(tenant, request, IdempotencyKey.of(key, request.fingerprint()))
    )


@router.post(
    "/{upload_id}/parts",
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": PART_FORM}}}},
)
async def add_part(
    service: ServiceDep,
    tenant: TenantDep,
    upload_id: str,
    request: Request,
    key: IdempotencyKeyHeader = None,
) -> PartObject:
    """Store a part durably. Parts may be sent in any order, and in parallel."""
    upload = await run_in_threadpool(service.uploads.get, tenant, upload_id)
    form = FileForm(request, upload.size, "data", "the size that the upload was created with")
    part = await run_in_threadpool(service.uploads.begin_part, upload, form.min_bytes)
    try:
        async for chunk in form.chunks(CHUNK_BYTES):
            await run_in_threadpool(part.append, chunk)
        stored = await run_in_threadpool(service.uploads.finish_part, upload, part, key)
    except BaseException:
        await run_in_threadpool(part.discard)
        raise
    return PartObject(id=stored.id, created_at=int(stored.created_at), upload_id=upload.id)


@router.post(
    "/{upload_id}/complete",
    openapi_extra=request_body_docs(CompleteUploadRequest, {"part_ids": ["part_…"]}),
)
def complete_upload(
    service: ServiceDep, tenant: TenantDep, upload_id: str, payload: JsonBody
) -> UploadObject:
    """Join the parts in the given order. The returned upload holds the new file."""
    upload = service.uploads.get(tenant, upload_id)
    return UploadObject.of(*service.uploads.complete(upload, CompleteUploadRequest.read(payload)))


@router.post("/{upload_id}/cancel")
def cancel_upload(service: ServiceDep, tenant: TenantDep, upload_id: str) -> UploadObject:
    """Cancel an upload. Its parts are erased soon afterwards."""
    return UploadObject.of(service.uploads.cancel(service.uploads.get(tenant, upload_id)))
