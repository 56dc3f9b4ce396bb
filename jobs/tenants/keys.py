"""Creates, finds and revokes API keys. The database stores a hash of each key, never the key."""

import hashlib
import re
import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.tables.tenants import api_keys
from jobs.model.errors import ConfigurationError
from jobs.model.ids import new_id
from jobs.model.job import DEFAULT_TENANT
from jobs.tenants.store import check_name

VALID_ADMIN_KEY = re.compile(r"[!-~]{16,256}")


ALL = sa.select(*api_keys.c["id", "hint", "tenant", "is_admin", "created_at", "revoked_at"])
BY_DIGEST = ALL.where(api_keys.c.digest == sa.bindparam("digest"))
ANY_EXISTS = sa.select(sa.exists(api_keys.select()))


@dataclass(frozen=True, slots=True)
class ApiKey:
    id: str
    hint: str
    tenant: str
    is_admin: bool
    created_at: float
    revoked_at: float | None


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._any_seen = False

    def create(self, tenant: str, *, is_admin: bool = False) -> str:
        check_name(tenant)
        secret = f"hr-{secrets.token_hex(24)}"
        self._store(secret, tenant, is_admin)
        return secret

    def adopt_admin_key(self, secret: str) -> ApiKey:
        """Store the key that was given as `--admin-key`. A revoked key stays revoked."""
        if not VALID_ADMIN_KEY.fullmatch(secret):
            raise ConfigurationError(
                "--admin-key should be 16 to 256 ASCII characters with no space, "
                "as from `openssl rand -hex 24`"
            )
        return self._store(secret, DEFAULT_TENANT, is_admin=True)

    def find(self, secret: str) -> ApiKey | None:
        with self._database.read() as connection:
            row = connection.execute(BY_DIGEST, {"digest": _digest(secret)}).first()
        return ApiKey(*row) if row else None

    def any_exists(self) -> bool:
        if not self._any_seen:
            with self._database.read() as connection:
                self._any_seen |= bool(connection.scalar(ANY_EXISTS))
        return self._any_seen

    def all(self) -> list[ApiKey]:
        with self._database.read() as connection:
            return [ApiKey(*row) for row in connection.execute(ALL.order_by(api_keys.c.id))]

    def revoke(self, id_or_secret: str) -> ApiKey:
        with_this_id = (key for key in self.all() if key.id == id_or_secret)
        if (key := self.find(id_or_secret) or next(with_this_id, None)) is None:
            raise ConfigurationError("There is no such key; `headrace keys list` shows their ids")
        update = api_keys.update().filter_by(id=key.id, revoked_at=None)
        with self._database.write() as connection:
            connection.execute(update.values(revoked_at=now()))
        return key

    def tenants(self) -> list[str]:
        return sorted({DEFAULT_TENANT, *(key.tenant for key in self.all())})

    def _store(self, secret: str, tenant: str, is_admin: bool) -> ApiKey:
        digest = _digest(secret)
        insert = self._database.insert(api_keys).values(
            id=new_id("key_"),
            digest=digest,
            hint=f"...{secret[-4:]}",
            tenant=tenant,
            is_admin=is_admin,
            created_at=now(),
        )
        with self._database.write() as connection:
            connection.execute(insert.on_conflict_do_nothing())
            return ApiKey(*connection.execute(BY_DIGEST, {"digest": digest}).one())


def _digest(secret: str) -> str:
    """Hash an API key. A fast hash is enough, because a long random key cannot be guessed."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
