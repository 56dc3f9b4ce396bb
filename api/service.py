"""What the routes work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from api.waiting import Endings
from jobs.database import Database
from jobs.fleet import Fleet
from jobs.job import DEFAULT_TENANT
from jobs.store import JobStore
from jobs.strict_json import MAX_BYTES, MAX_DEPTH


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_request_bytes: int = MAX_BYTES
    max_json_depth: int = MAX_DEPTH


@dataclass(frozen=True, kw_only=True)
class Service:
    database: Database
    store: JobStore
    fleet: Fleet
    endings: Endings
    limits: Limits
    promised_models: list[str]
    models_loaded: Callable[[], bool]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _tenant() -> str:
    return DEFAULT_TENANT


TheService = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]
