"""The commands that work directly on the database: `keys`, `tenants` and `migrate`."""

import json
import math
import sys
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import typer
from typer import Option

from headrace.option_groups import with_option_groups
from headrace.options import StorageOptions
from jobs.model.errors import ConfigurationError
from jobs.model.job import DEFAULT_TENANT, Json, Priority
from jobs.policies.quota import TenantQuota, overbooking

if TYPE_CHECKING:
    from jobs.db.database import Database

keys = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage API keys.")
tenants = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage tenants.")

TenantName = Annotated[str, typer.Argument(help=f"{DEFAULT_TENANT}, or the tenant of a key.")]


@dataclass(frozen=True)
class TenantOptions:
    """The options of `headrace tenants set`. A setting that is None is left unchanged."""

    title: ClassVar[str] = "Quota"

    weight: Annotated[
        float | None,
        Option(min=0.001, max=10**6, help="The tenant's share within a priority; initially 1."),
    ] = None
    max_running: Annotated[
        int | None, Option(min=0, max=10**9, help="The most jobs that run at once; 0 for no cap.")
    ] = None
    reserved_slots: Annotated[
        int | None,
        Option(
            min=0,
            max=10**9,
            help="The slots reserved on each model. Other tenants borrow them while unused.",
        ),
    ] = None
    requests_per_minute: Annotated[
        float | None,
        Option(min=0, max=10**9, help="The rate limit on new jobs and batches; 0 for no limit."),
    ] = None
    max_priority: Annotated[
        Literal["high", "normal", "low"] | None,
        Option(help="The highest priority that the tenant may use."),
    ] = None
    webhook_secret: Annotated[
        str | None, Option(help="The secret that signs events sent to a webhook_url.")
    ] = None

    def quota_changes(self) -> dict[str, Any]:
        """Return the quota fields that were given. A cap or rate limit of 0 becomes None (off)."""
        given = {
            f.name: value
            for f in fields(TenantQuota)
            if (value := getattr(self, f.name)) is not None
        }
        if any(isinstance(value, float) and math.isnan(value) for value in given.values()):
            raise ConfigurationError("A weight or a rate should be a number")
        if self.max_priority:
            given["max_priority"] = Priority.named(self.max_priority).value
        limits = ("max_running", "requests_per_minute")
        return given | {name: None for name in limits if given.get(name) == 0}


@keys.command("create")
@with_option_groups
def create_key(
    storage: StorageOptions,
    tenant: Annotated[str, Option(help="The key's tenant. A new name creates a tenant.")],
    admin: Annotated[bool, Option("--admin", help="Let the key use the admin routes too.")] = False,
) -> None:
    """Create a key and print it, this once only. Once a key exists, the API requires keys.

    \b
    Example:
      headrace keys create --tenant research
    """
    from jobs.tenants.keys import Keys

    database = _open_database(storage, may_be_new=True)
    print(Keys(database).create(tenant, is_admin=admin))
    print(f"A key for {tenant}, stored in {database.file or database.name}", file=sys.stderr)


@keys.command("list")
@with_option_groups
def list_keys(storage: StorageOptions) -> None:
    """Print each key's id, tenant and last characters, as a line of JSON.

    \b
    Example:
      headrace keys list
    """
    from jobs.tenants.keys import Keys

    for key in Keys(_open_database(storage)).all():
        print(json.dumps(asdict(key)))


@keys.command("revoke")
@with_option_groups
def revoke_key(
    key: Annotated[str, typer.Argument(help="The key's id, or the key itself.")],
    storage: StorageOptions,
) -> None:
    """Refuse a key from the next request on. The tenant's jobs keep running.

    \b
    Example:
      headrace keys revoke KEY_ID
    """
    from jobs.tenants.keys import Keys

    revoked = Keys(_open_database(storage)).revoke(key)
    print(f"Revoked {revoked.id} of {revoked.tenant}")


@tenants.command("list")
@with_option_groups
def list_tenants(storage: StorageOptions) -> None:
    """Print each tenant and its quota as a line of JSON.

    \b
    Example:
      headrace tenants list
    """
    database = _open_database(storage)
    for name in _tenant_names(database):
        print(json.dumps(_describe_tenant(database, name)))


@tenants.command("show")
@with_option_groups
def show_tenant(name: TenantName, storage: StorageOptions) -> None:
    """Print a tenant's quota and webhook signing secret as JSON.

    \b
    Example:
      headrace tenants show research
    """
    from jobs.webhooks.signing import tenant_secret

    database = _open_database(storage)
    if name not in _tenant_names(database):
        raise ConfigurationError(f"There is no tenant {name!r}; see `headrace tenants list`")
    print(
        json.dumps(
            _describe_tenant(database, name) | {"webhook_secret": tenant_secret(database, name)}
        )
    )


@tenants.command("set")
@with_option_groups
def set_tenant(name: TenantName, changes: TenantOptions, storage: StorageOptions) -> None:
    """Change a tenant's quota and print it. A running service needs no restart.

    \b
    Example:
      headrace tenants set research --weight 3 --max-running 100
    """
    from jobs.queue.fleet import Fleet
    from jobs.tenants.keys import Keys
    from jobs.tenants.store import Tenants, check_name
    from jobs.webhooks.signing import set_tenant_secret

    check_name(name)
    quota, database = changes.quota_changes(), _open_database(storage, may_be_new=True)
    if changes.webhook_secret is not None:
        set_tenant_secret(database, name, changes.webhook_secret)
    Tenants(database).change(name, **quota)
    print(json.dumps(_describe_tenant(database, name)))
    if name not in Keys(database).tenants():
        print(f"Warning: {name} has no key yet", file=sys.stderr)
    for model in Fleet(database).models():
        if warning := overbooking(Tenants(database).custom_quotas(), model.name, model.slots):
            print(f"Warning: {warning}", file=sys.stderr)


@with_option_groups
def migrate(storage: StorageOptions) -> None:
    """Bring the database's schema up to date.

    \b
    Example:
      headrace migrate --database-url postgresql://db/headrace
    """
    import migrations

    database = storage.open_database()
    migrations.upgrade(database)
    database.space.enable_shrinking()
    print(f"The database at {database.name} is up to date")


def _tenant_names(database: "Database") -> list[str]:
    from jobs.tenants.keys import Keys
    from jobs.tenants.store import Tenants

    return sorted({*Keys(database).tenants(), *Tenants(database).names()})


def _describe_tenant(database: "Database", name: str) -> Json:
    from jobs.tenants.store import Tenants

    quota = Tenants(database).quota(name)
    return {"name": name, **asdict(quota), "max_priority": quota.max_priority.label}


def _open_database(storage: StorageOptions, *, may_be_new: bool = False) -> "Database":
    """Open the database and require a current schema. With `may_be_new`, migrate an empty one."""
    import migrations

    if not (may_be_new or storage.database_url or storage.data_dir.expanduser().is_dir()):
        raise ConfigurationError(f"There is no {storage.data_dir}; give the service's --data-dir")
    database = storage.open_database()
    if may_be_new and migrations.is_empty(database):
        migrations.upgrade(database)
    migrations.require_current(database)
    return database
