"""Stores each tenant's quota, and enforces its rate limit across all API processes."""

import math
import re
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from jobs.db.database import Database, Row, now
from jobs.db.tables.tenants import tenants
from jobs.model.errors import ConfigurationError, Refusal
from jobs.model.job import Priority
from jobs.policies.quota import DEFAULT_QUOTA, TenantQuota
from jobs.webhooks.signing import tenant_secret

VALID_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
MINUTE = 60

_QUOTA = [tenants.c[field.name] for field in fields(TenantQuota)]
QUOTA_OF_TENANT = sa.select(*_QUOTA).where(tenants.c.name == sa.bindparam("tenant"))
CUSTOM_QUOTAS = sa.select(*_QUOTA, tenants.c.name).where(
    sa.or_(*(column.is_distinct_from(getattr(DEFAULT_QUOTA, column.name)) for column in _QUOTA))
)


def check_name(name: str) -> None:
    if not VALID_NAME.fullmatch(name):
        raise ConfigurationError(
            "A tenant's name should be up to 64 letters, digits and _.@-, and start with no sign"
        )


class Tenants:
    def __init__(self, database: Database) -> None:
        self._database = database

    def names(self) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(sa.select(tenants.c.name)))

    def quota(self, tenant: str) -> TenantQuota:
        with self._database.read() as connection:
            row = connection.execute(QUOTA_OF_TENANT, {"tenant": tenant}).first()
        return _read_quota(row) if row else DEFAULT_QUOTA

    def custom_quotas(self) -> dict[str, TenantQuota]:
        with self._database.read() as connection:
            return {row.name: _read_quota(row) for row in connection.execute(CUSTOM_QUOTAS)}

    def change(self, tenant: str, **quota: Any) -> None:
        check_name(tenant)
        # This call creates the tenant's row if it is missing.
        tenant_secret(self._database, tenant)
        if "requests_per_minute" in quota:
            quota["paid_until"] = 0
        if quota:
            with self._database.write() as connection:
                connection.execute(tenants.update().filter_by(name=tenant).values(quota))

    def charge_request(self, tenant: str, quota: TenantQuota) -> None:
        """Count one request against the tenant's rate limit, or raise a Refusal with status 429.

        Each request moves `paid_until` forward by its share of a minute. That time may run up to a
        minute ahead of the clock, which allows a burst of one minute's requests.
        """
        if not (per_minute := quota.requests_per_minute):
            return
        cost, paid_until = MINUTE / per_minute, tenants.c.paid_until
        excess = paid_until - now() - max(MINUTE - cost, 0)
        charge = tenants.update().where(tenants.c.name == tenant, excess <= 0)
        start = sa.case((paid_until > now(), paid_until), else_=now())
        with self._database.write() as connection:
            if connection.execute(charge.values(paid_until=start + cost)).rowcount:
                return
            seconds = connection.scalar(sa.select(excess).where(tenants.c.name == tenant))
        raise Refusal(
            f"Your tenant may create {per_minute:g} jobs and batches a minute.",
            code="rate_limit_exceeded",
            status=429,
            retry_after=max(1, math.ceil(seconds or 0)),
        )


def _read_quota(row: Row) -> TenantQuota:
    values = {column.name: value for column, value in zip(_QUOTA, row, strict=False)}
    return TenantQuota(**values | {"max_priority": Priority(row.max_priority)})
