"""`headrace keys` and `headrace tenants`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.option_groups import with_option_groups
from headrace.options import Storage, TenantChanges
from jobs.model.errors import ConfigurationError
from jobs.model.job import DEFAULT_TENANT, Json
from jobs.policies.quota import overbooking

if TYPE_CHECKING:
    from jobs.db.database import Database

keys = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage API keys.")
tenants = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage tenants.")

TenantName = Annotated[str, typer.Argument(help=f"{DEFAULT_TENANT}, or a key's tenant.")]


@keys.command("create")
@with_option_groups
def create_key(
    storage: Storage,
    tenant: Annotated[str, typer.Option(help="Whose jobs it reaches. A new name is a new tenant.")],
    admin: Annotated[bool, typer.Option("--admin", help="Also the operator's routes.")] = False,
) -> None:
    """Print a new key. It cannot be shown again, and from now on every call needs a key."""
    from jobs.tenants.keys import Keys

    database = _open(storage, may_be_new=True)
    print(Keys(database).create(tenant, is_admin=admin))
    print(f"A key for {tenant}, stored in {database.file or database.name}", file=sys.stderr)


@keys.command("list")
@with_option_groups
def list_keys(storage: Storage) -> None:
    """Print each key's id, tenant and last characters, as a line of JSON."""
    from jobs.tenants.keys import Keys

    for key in Keys(_open(storage)).all():
        print(json.dumps(asdict(key)))


@keys.command("revoke")
@with_option_groups
def revoke_key(
    key: Annotated[str, typer.Argument(help="Its id, or the key itself.")], storage: Storage
) -> None:
    """Refuse a key from the next request on. Its tenant's jobs go on."""
    from jobs.tenants.keys import Keys

    revoked = Keys(_open(storage)).revoke(key)
    print(f"Revoked {revoked.id} of {revoked.tenant}")


@tenants.command("list")
@with_option_groups
def list_tenants(storage: Storage) -> None:
    """Print each tenant and its terms as a line of JSON."""
    database = _open(storage)
    for name in _tenant_names(database):
        print(json.dumps(_describe(database, name)))


@tenants.command("show")
@with_option_groups
def show_tenant(name: TenantName, storage: Storage) -> None:
    """Print a tenant, with the secret that signs for its webhook_url, as JSON."""
    from jobs.webhooks.signing import tenant_secret

    database = _open(storage)
    if name not in _tenant_names(database):
        raise ConfigurationError(f"There is no tenant {name!r}; see `headrace tenants list`")
    print(json.dumps(_describe(database, name) | {"webhook_secret": tenant_secret(database, name)}))


@tenants.command("set")
@with_option_groups
def set_tenant(name: TenantName, storage: Storage, changes: TenantChanges) -> None:
    """Change a tenant's terms, on a running service too, and print them."""
    from jobs.queue.fleet import Fleet
    from jobs.tenants.keys import Keys
    from jobs.tenants.store import Tenants, check_name
    from jobs.webhooks.signing import set_tenant_secret

    check_name(name)
    quota, database = changes.quota(), _open(storage, may_be_new=True)
    if changes.webhook_secret is not None:
        set_tenant_secret(database, name, changes.webhook_secret)
    Tenants(database).change(name, **quota)
    print(json.dumps(_describe(database, name)))
    if name not in Keys(database).tenants():
        print(f"Warning: {name} has no key yet", file=sys.stderr)
    for model in Fleet(database).models():
        if warning := overbooking(Tenants(database).custom_quotas(), model.name, model.slots):
            print(f"Warning: {warning}", file=sys.stderr)


def _tenant_names(database: "Database") -> list[str]:
    from jobs.tenants.keys import Keys
    from jobs.tenants.store import Tenants

    return sorted({*Keys(database).tenants(), *Tenants(database).names()})


def _describe(database: "Database", name: str) -> Json:
    from jobs.tenants.store import Tenants

    quota = Tenants(database).quota(name)
    return {"name": name, **asdict(quota), "max_priority": quota.max_priority.label}


def _open(storage: Storage, *, may_be_new: bool = False) -> "Database":
    import migrations
    from headrace.process import open_database

    if not (may_be_new or storage.database_url or storage.data_dir.expanduser().is_dir()):
        raise ConfigurationError(f"There is no {storage.data_dir}; give the service's --data-dir")
    database = open_database(storage)
    if may_be_new and migrations.is_empty(database):
        migrations.upgrade(database)
    migrations.require_current(database)
    return database
