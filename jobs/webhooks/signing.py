"""Signs events with the Standard Webhooks `v1` scheme, and manages tenants' signing secrets."""

import base64
import hmac
import secrets
import time

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.tenants import tenants
from jobs.model.errors import ConfigurationError

PREFIX = "whsec_"


def new_secret() -> str:
    return PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def signed_headers(event_id: str, body: bytes, signers: list[str]) -> dict[str, str]:
    timestamp = str(int(time.time()))
    message = f"{event_id}.{timestamp}.".encode() + body
    digests = (hmac.digest(_key(secret), message, "sha256") for secret in signers)
    return {
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(d).decode()}" for d in digests),
    }


def tenant_secret(database: Database, tenant: str) -> str:
    """Return the secret that signs events sent to a job's or batch's own `webhook_url`.

    Each tenant has one, which is created on first use.
    """
    with database.read() as connection:
        secret = connection.scalar(sa.select(tenants.c.webhook_secret).filter_by(name=tenant))
    if secret:
        return str(secret)
    insert = database.insert(tenants).values(name=tenant, webhook_secret=new_secret())
    with database.write() as connection:
        connection.execute(insert.on_conflict_do_nothing())
    return tenant_secret(database, tenant)


def set_tenant_secret(database: Database, tenant: str, secret: str) -> None:
    try:
        is_usable = bool(_key(secret))
    except ValueError:
        is_usable = False
    if not is_usable:
        raise ConfigurationError(
            f"--webhook-secret should be {PREFIX} and base64, as from "
            f'`echo "{PREFIX}$(openssl rand -base64 32)"`'
        )
    insert = database.insert(tenants).values(name=tenant, webhook_secret=secret)
    with database.write() as connection:
        connection.execute(
            insert.on_conflict_do_update(index_elements=["name"], set_={"webhook_secret": secret})
        )


def _key(secret: str) -> bytes:
    """Return a secret's HMAC key.

    A secret without the `whsec_` prefix is used as raw bytes, as the `openai` client does.
    """
    if secret.startswith(PREFIX):
        return base64.b64decode(secret.removeprefix(PREFIX), validate=True)
    return secret.encode()
